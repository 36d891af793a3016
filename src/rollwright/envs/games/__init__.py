"""Two-player games.

Inside the library, a game is a *joint environment*: its observations and actions are pairs, its
reward is the first player's, and the second player's is in the info.
"""

OTHER_REWARD = "rollwright.other_reward"
