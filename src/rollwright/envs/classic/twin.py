"""What the twins have in common."""

import functools
from typing import Any, ClassVar

import gymnasium
import numpy as np
from jaxtyping import Array

from rollwright.envs.compiled import CompiledEnv
from rollwright.errors import import_extra


class Twin(CompiledEnv):
    """A Gymnasium task in float32, whose state is the same vector as the original's."""

    original: ClassVar[str]

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        with gymnasium.make(self.original) as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = gymnasium.spec(self.original).max_episode_steps
        self.metadata = {**self.metadata, "render_fps": env.metadata["render_fps"]}

    def observe(self, state: Array) -> Array:
        return state

    def draw(self, state: Any) -> Any:
        import_extra("pygame", f"Rendering {self.original}", "video")
        painter = _painter(self.original)
        painter.state = np.asarray(state, np.float64)
        return painter.render()


@functools.cache
def _painter(env_id: str) -> Any:
    env = gymnasium.make(env_id, render_mode="rgb_array").unwrapped
    env.reset()
    return env
