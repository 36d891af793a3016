"""Brax's environments as compiled environments."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.suites.common import (
    Importer,
    boxes_like,
    raw,
    refuse_wrappers,
    shapes_from,
    with_attribute,
)
from rollwright.envs.suites.dm_control import choose_renderer
from rollwright.errors import EnvError

PRIVILEGED = "privileged_state"
_FOR_TRAINING = ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper", "EpisodeWrapper")


class Brax(CompiledEnv):
    """It steps the bare environment, so each episode has a start and a last observation of its own.

    The state is Brax's. Without `privileged`, any such part of the observation is left out.
    """

    max_episode_steps: int | None = 1000
    action_repeat = 1

    def __init__(self, env: Any, *, privileged: bool = True) -> None:
        super().__init__()
        while type(env).__name__ in _FOR_TRAINING:  # as `brax.envs.create` adds them
            if type(env).__name__ == "EpisodeWrapper":
                self._time_by(env.episode_length, env.action_repeat)
            env = env.env
        refuse_wrappers(env, "env", *_FOR_TRAINING, "EvalWrapper")
        self.env, seen = env, shapes_from(lambda key: _checkable(env).reset(raw(key)).obs)
        if isinstance(seen, Mapping) and PRIVILEGED in seen:
            self.critic_only = (PRIVILEGED,) * privileged
            seen = {name: seen[name] for name in seen if privileged or name != PRIVILEGED}
        self.observation_space = boxes_like(seen)
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        fps = 1 / float(getattr(env, "dt", 1 / 30) * self.action_repeat)
        self.metadata = {**self.metadata, "render_fps": fps}

    def _time_by(self, episode_length: int | None, action_repeat: int) -> None:
        """As in the suite's own training, where the length counts each repeat."""
        self.action_repeat = action_repeat
        self.max_episode_steps = episode_length and math.ceil(episode_length / action_repeat)

    def initial(self, key: PRNGKeyArray) -> Any:
        return _checkable(self.env).reset(raw(key))

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        def step(state: Any, _: None) -> tuple[Any, Any]:
            state = self.env.step(state, action)
            return state, (state.reward, state.done > 0)

        if self.action_repeat == 1:
            state, (rewards, ends) = step(state, None)
        else:
            state, (rewards, ends) = jax.lax.scan(step, state, length=self.action_repeat)
        return Outcome(state, jnp.sum(rewards), jnp.any(ends), info=dict(state.metrics))

    def observe(self, state: Any) -> Any:
        return state.obs

    def draw(self, state: Any) -> Any:
        import mujoco

        try:  # Playground draws from the whole state
            return self.env.render([getattr(state, "pipeline_state", state)])[0]
        except mujoco.FatalError as error:
            raise EnvError(
                f"MuJoCo cannot draw ({error})",
                detail="Without a screen, set MUJOCO_GL to osmesa or egl before it is imported.",
            ) from None


class _Model:
    """A MuJoCo model, with the field that Brax checks at each reset and that MuJoCo 4 lacks."""

    def __init__(self, model: Any) -> None:
        self._model, self.geom_solmix = model, getattr(model, "geom_solmix", np.ones(1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _checkable(env: Any) -> Any:
    if getattr(system := getattr(env, "sys", None), "mj_model", None) is None:
        return env
    return with_attribute(env, "env", "sys", system.replace(mj_model=_Model(system.mj_model)))  # type: ignore[union-attr]


adapt = Brax


def load(importer: Importer) -> None:
    choose_renderer()
    importer("brax.envs")


def names() -> list[str]:
    from brax import envs

    return list(envs._envs)


def make(name: str, *, privileged: bool = True, **env_kwargs: Any) -> Brax:
    from brax import envs

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # that it is no longer maintained
        return Brax(envs.get_environment(name, **env_kwargs), privileged=privileged)
