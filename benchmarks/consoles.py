"""Atari games as object environments, from the console's memory. Discovery never sees these."""

import gymnasium
import numpy as np
from gymnasium import spaces

# For each object: its row and column, each an address (or None) and what is added to make a pixel.
OBJECTS = {
    "Breakout": {"Paddle": ((None, 191), (72, -39)), "Ball": ((101, 11), (99, -48))},
    "Pong": {
        "Paddle": ((51, -6), (None, 142)),
        "Rival": ((50, -7), (None, 18)),
        "Ball": ((54, -12), (49, -48)),
    },
}


def objects_in(game, memory):
    """The ball is absent while its row's address holds 0."""

    def place(axes):
        values = [
            shift + (0 if address is None else int(memory[address])) for address, shift in axes
        ]
        return np.float32([*values, axes[0][0] is None or memory[axes[0][0]] > 0])

    return {name: place(axes) for name, axes in OBJECTS[game].items()}


class FromMemory(gymnasium.ObservationWrapper):
    def __init__(self, game, repeat_action_probability=0.0):
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        options = {"obs_type": "ram", "repeat_action_probability": repeat_action_probability}
        super().__init__(gymnasium.make(f"ALE/{game}-v5", disable_env_checker=True, **options))
        self.game = game
        self.observation_space = spaces.Dict({k: spaces.Box(-50, 270, (3,)) for k in OBJECTS[game]})

    def observation(self, observation):
        return objects_in(self.game, observation)
