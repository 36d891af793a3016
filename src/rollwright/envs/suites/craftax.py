"""Craftax's environments as compiled environments."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.suites.common import (
    NO_LIMIT,
    Importer,
    as_limit,
    boxes_like,
    raw,
    shapes_from,
    to_gymnasium,
)

_TILE = 16  # pixels a side in a video; Craftax has textures for this size


class Craftax(CompiledEnv):
    """It calls `step_env`, which never resets, and keeps the time limit out of its `done`.

    The state is Craftax's own. Pictures are bytes, so that `CnnPolicy` takes them.
    """

    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__()
        self.env, self.params = env, env.default_params if params is None else params
        self.action_space = to_gymnasium(env.action_space(self.params))
        seen = shapes_from(lambda key: env.get_obs(self.initial(key)))
        self.is_visual = len(seen.shape) == 3
        picture = spaces.Box(0, 255, seen.shape, np.uint8)
        self.observation_space = picture if self.is_visual else boxes_like(seen)
        self.metadata = {**self.metadata, "render_fps": 10}

    @property
    def max_episode_steps(self) -> int | None:
        """The parameters' `max_timesteps`."""
        return int(self.params.max_timesteps)

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int | None) -> None:
        self.params = self.params.replace(max_timesteps=as_limit(limit))

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.env.reset_env(raw(key), self.params)[1]

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        _, state, reward, _, info = self.env.step_env(raw(key), state, action, self.params)
        is_over = self.env.is_terminal(state, self.params.replace(max_timesteps=NO_LIMIT))
        return Outcome(state, reward, is_over, info=info)

    def observe(self, state: Any) -> Any:
        seen = self.env.get_obs(state)
        return jnp.round(255 * seen).clip(0, 255) if self.is_visual else seen

    def draw(self, state: Any) -> Any:
        package = type(state).__module__.removesuffix(".craftax_state").removesuffix(".envs")
        return np.asarray(_renderer(package)(state)).clip(0, 255).astype(np.uint8)


@functools.cache
def _renderer(package: str) -> Callable[[Any], Any]:
    module = importlib.import_module(f"{package}.renderer")
    return jax.jit(module.make_craftax_pixel_renderer(_TILE))


adapt = Craftax


def load(importer: Importer) -> None:
    importer("craftax.craftax_env")


def names() -> list[str]:
    return [f"Craftax{a}-{b}-v1" for a in ("", "-Classic") for b in ("Symbolic", "Pixels")]


def make(name: str, **params: Any) -> Craftax:
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    return Craftax(env, env.default_params.replace(**params))
