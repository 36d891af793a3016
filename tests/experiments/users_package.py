"""Stands in for a package of environments, with the quirks of MiniGrid, PyBullet and highway-env.

Importing it registers its id. It observes text beside a small grid, prints past `sys.stdout`, and
draws nothing under SDL's dummy screen.
"""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollwright import sb3


class Corridor(gym.Env):
    """Four steps, each of which pays `pay`. The grid holds the count of steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=spaces.Text(9)
    )

    def __init__(self, pay=1.0, render_mode=None):
        os.write(1, b"argv[0]=--chatter\n")
        self.pay, self.render_mode = pay, render_mode

    def _observation(self):
        return {"image": np.full((7, 7, 3), self.count, np.uint8), "mission": "go"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 1
        return self._observation(), {}

    def step(self, action):
        self.count += 1
        return self._observation(), self.pay, self.count == 5, False, {}

    def render(self):
        shade = 50 * self.count * (os.environ.get("SDL_VIDEODRIVER") != "dummy")
        return np.full((16, 16, 3), shade, np.uint8) if self.render_mode else None


class Corner(gym.ObservationWrapper):
    def __init__(self, env, width=1):
        super().__init__(env)
        self.observation_space, self.width = spaces.Box(0, 999, (width,)), width

    def observation(self, observation):
        return observation["image"][0, : self.width, 0].astype(np.float32)


class Times(gym.ObservationWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def observation(self, observation):
        return observation * self.factor


class VecPlus(sb3.VecEnvWrapper):
    def __init__(self, venv, amount):
        super().__init__(venv)
        self.amount = amount

    def reset(self):
        return self.venv.reset() + self.amount

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations + self.amount, *rest


class Diary(sb3.BaseCallback):
    """Writes the first environment's observation at each step."""

    def __init__(self, file):
        super().__init__()
        self.file = Path(file)

    def _on_step(self):
        with self.file.open("a") as file:
            print(*self.locals["new_obs"][0].astype(int), file=file)
        return True


gym.register("Corridor-v0", f"{__name__}:Corridor")
