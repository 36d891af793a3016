"""The package `slimevolleygym`, as an outside judge of our SlimeVolley and of agents.

Install it with `pip install --no-deps slimevolleygym`. It imports the retired `gym`, for which
empty modules stand in: only its `Game` and its `BaselinePolicy` are used.
"""

import sys
import types

import gymnasium
import numpy as np


def _stand_in_for_gym():
    names = ("gym", "gym.spaces", "gym.utils", "gym.envs", "gym.envs.registration")
    gym, *_, registration = modules = [types.ModuleType(name) for name in names]
    gym.Env = gym.ObservationWrapper = gym.RewardWrapper = gym.Wrapper = object
    gym.spaces, modules[2].seeding = modules[1], None
    registration.register = lambda *arguments, **keywords: None
    sys.modules.update(zip(names, modules, strict=True))
    try:
        with np.printoptions():  # it sets its own
            from slimevolleygym import slimevolley
    finally:
        for name in names:
            del sys.modules[name]
    return slimevolley


original = _stand_in_for_gym()


def advance(game, left, right):
    """One step of their game. Returns the right player's reward."""
    game.agent_left.setAction(left)
    game.agent_right.setAction(right)
    return game.step()


def is_over(game):
    return min(game.agent_left.life, game.agent_right.life) <= 0


class Original(gymnasium.Env):
    """Their game from the right side, against `opponent(observation)` or their own baseline."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))
    action_space = gymnasium.spaces.MultiBinary(3)

    def __init__(self, opponent=None):
        self.opponent = opponent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game, self.steps = original.Game(self.np_random), 0
        self.reply = self.opponent or original.BaselinePolicy().predict
        return self.game.agent_right.getObservation(), {}

    def step(self, action):
        game, self.steps = self.game, self.steps + 1
        reward = advance(game, self.reply(game.agent_left.getObservation()), action)
        return game.agent_right.getObservation(), reward, is_over(game), self.steps >= 3000, {}
