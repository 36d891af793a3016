"""Host environments whose right answers are known. Workers import this, so it avoids JAX."""

import copy
import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes the step within the episode, and pays 1 for each."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, timeout=False):
        self.length, self.timeout = length, timeout
        self.count = self.total = 0

    def observe(self):
        return np.array([self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = (options or {}).get("start", 0)
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        self.total += 1
        ended = self.count >= self.length
        info = {"cost": 10.0 * self.count, "is_success": self.length == 3}
        return self.observe(), 1.0, ended and not self.timeout, ended and self.timeout, info


class Reusing(Counter):
    """Returns the same array every time."""

    def __init__(self, *args):
        super().__init__(*args)
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.count
        return self.buffer


class Faulty(Counter):
    """At its step number `at`, returns whatever `fault` makes of the result."""

    def __init__(self, fault, at=20):
        super().__init__(7)
        self.fault, self.at = fault, at

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.total == self.at else result


class Strict(gym.Env):
    """Shows random observations, and refuses any action that is not exactly of its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space
        self.observation_space.seed(0)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert_exactly_in(self.action_space, action)
        self.actions.append(action)
        return self.observation_space.sample(), 0.5, len(self.actions) % 5 == 0, False, {}


def assert_exactly_in(space, value):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert len(value) == len(space)
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            assert_exactly_in(space[key], value[key])
    else:
        assert (value.dtype, value.shape) == (space.dtype, space.shape)
        assert space.contains(np.asarray(value)[()] if space.shape else np.asarray(value))


class FewLegal(gym.Env):
    """Three of 1,400 actions are legal, and none once the episode is over."""

    observation_space = spaces.Box(0, 5, (1,))
    action_space = spaces.Discrete(1400)

    def __init__(self, length=4):
        self.length = length

    def deal(self):
        self.mask = np.zeros(1400, np.int8)
        if self.count < self.length:
            self.mask[self.np_random.choice(1400, 3)] = 1
        return np.array([self.count], np.float32), self.info()

    def info(self):
        return {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.deal()

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.count += 1
        observation, info = self.deal()
        return observation, 1.0, self.count == self.length, False, info


class FewLegalByMethod(FewLegal):
    def info(self):
        return {}

    def action_masks(self):
        return self.mask.astype(bool)


class Tenth(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reward(self, reward):
        return reward / 10


class Careless(Counter):
    """Draws from everything but its own generator; even as it is made, unless given that draw."""

    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, layout=None):
        super().__init__()
        self.layout = np.random.rand() if layout is None else layout

    def observe(self):
        draws = np.random.rand(), random.random(), self.observation_space.sample()[0], self.layout
        return np.array(draws, np.float32)
