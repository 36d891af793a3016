"""Games for several players.

Inside the library, a game for two is a *joint environment*: its observations and actions are pairs,
its reward is the first player's, and the second player's is in the info. For MAPPO, a game is a
*team environment*, whose observations are those of a `TeamSpace`.
"""

OTHER_REWARD = "rollwright.other_reward"
