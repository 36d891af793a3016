"""Brax's environments as compiled environments."""

import warnings
from collections.abc import Mapping
from typing import Any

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
from rollwright.errors import SpaceError

PRIVILEGED = "privileged_state"
_FOR_TRAINING = ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper", "EpisodeWrapper")


class Brax(CompiledEnv):
    """It steps the bare environment, so each episode has a start and a last observation of its own.

    The state is Brax's. Without `privileged`, any such part of the observation is left out.
    """

    max_episode_steps: int | None = 1000

    def __init__(self, env: Any, *, privileged: bool = True) -> None:
        super().__init__()
        while type(env).__name__ in _FOR_TRAINING:  # as `brax.envs.create` adds them
            if type(env).__name__ == "EpisodeWrapper":
                if env.action_repeat != 1:
                    raise SpaceError("EpisodeWrapper's action_repeat must be 1.")
                self.max_episode_steps = env.episode_length
            env = env.env
        refuse_wrappers(env, "env", *_FOR_TRAINING, "EvalWrapper")
        self.env, seen = env, shapes_from(lambda key: _checkable(env).reset(raw(key)).obs)
        if isinstance(seen, Mapping) and PRIVILEGED in seen:
            self.critic_only = (PRIVILEGED,) * privileged
            seen = {name: seen[name] for name in seen if privileged or name != PRIVILEGED}
        self.observation_space = boxes_like(seen)
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.metadata = {**self.metadata, "render_fps": 1 / float(getattr(env, "dt", 1 / 30))}

    def initial(self, key: PRNGKeyArray) -> Any:
        return _checkable(self.env).reset(raw(key))

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        state = self.env.step(state, action)
        return Outcome(state, state.reward, state.done > 0, info=dict(state.metrics))

    def observe(self, state: Any) -> Any:
        return state.obs

    def draw(self, state: Any) -> Any:
        return self.env.render([state.pipeline_state])[0]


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
