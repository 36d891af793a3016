"""Stable-Baselines3 `VecEnv`s, by duck typing."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwright.envs.base import (
    LIFE_LOST,
    EnvBatch,
    Info,
    Observed,
    Options,
    StepResult,
    blaming,
    refuse_options,
)
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.host.vector import WrappedBatch
from rollwright.envs.host.wrappers import batch_within, layers_of
from rollwright.envs.values import Array, take
from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Spaces

_LAST = "terminal_observation"


def is_vec_env(env: Any) -> bool:
    """Whether this object has the interface of SB3's `VecEnv`."""
    return all(hasattr(env, name) for name in ("num_envs", "step_wait", "observation_space"))


def find_vec_normalize(env: Any) -> Any:
    """The `VecNormalize` among an environment's wrappers, or None."""
    while env is not None and not hasattr(type(env), "get_original_reward"):
        env = getattr(env, "__dict__", {}).get("venv")
    return env


class _OwnSeeds(EnvBatch):
    """SB3's vectors hold what `seed` was given until their next reset."""

    @property
    def next_seed(self) -> int | None:
        return getattr(layers_of(self.given)[-1], "_seeds", [None])[0]

    @next_seed.setter
    def next_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.given.seed(seed)
        elif self.next_seed is not None:
            layers_of(self.given)[-1]._reset_seeds()


class SB3DummyVecEnv(_OwnSeeds, SerialEnvs):
    """A bare `DummyVecEnv` only loops over its environments, which is quicker done here."""

    def __init__(self, env: Any) -> None:
        super().__init__(env.envs)
        self.given = env

    def _own_options(self) -> Sequence[Options]:
        options = self.given._options
        self.given._reset_options()
        return options


class SB3VecEnv(_OwnSeeds, WrappedBatch):
    """Recovers the true last observations and the timeouts from the infos."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, Spaces.of(env.observation_space, env.action_space))
        self._base = layers_of(env)[-1]
        self._ours: EnvBatch | None = batch_within(env)
        """The batch beneath the wrappers, which has read the masks and the lives already."""
        self._has_lives = not self._ours and _all_have(env, "was_real_done")  # EpisodicLife
        self._has_mask_method = not self._ours and _all_have(env, "action_masks")
        self._driver: object = None
        if self._ours is not None:
            self._ours.expect_single_steps()

    @property
    def driven_by(self) -> object:
        is_taken = self._ours is not None and self._ours.driven_by is not self._base
        return None if is_taken else self._driver

    @driven_by.setter
    def driven_by(self, driver: object) -> None:
        self._driver = driver

    def sources(self) -> Sequence[Any]:
        return super().sources() if self._ours is None else [self._base, *self._ours.sources()]

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        refuse_options(options, "a VecEnv")
        with blaming():
            self.next_seed = seed
            observation = self._observation(self.given.reset())
            return Observed(observation, self._mask(np.ones(self.n_envs, bool), ()))

    def step(self, actions: Any) -> StepResult:
        with blaming():
            if self.spaces.action.is_nested:  # a VecEnv indexes its actions
                actions = [take(self.spaces.action, actions, i) for i in range(self.n_envs)]
            batch, reward, dones, infos = self._step(actions)
            observation = next_observation = self._observation(batch)
            ended = self._column("done", dones, bool)
            truncated = np.zeros(self.n_envs, bool)
            if ended.any():
                truncated = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
                next_observation, truncated = self._endings(observation, ended, truncated, infos)
            reward = self._column("reward", reward, float)
            return StepResult(
                next_observation,
                reward,
                ended & ~truncated,
                truncated,
                infos,
                Observed(observation, self._mask(ended, infos)),
                self._raw_reward(reward, infos),
                life_lost=self._life_lost(ended & ~truncated, infos),
            )

    def _endings(
        self, observation: Any, ended: Array, truncated: Array, infos: Sequence[Info]
    ) -> tuple[Any, Array]:
        """A wrapper may forget the last observations. As in SB3, only a timeout needs its own."""
        with contextlib.suppress(SpaceError):
            return self._successors(observation, ended, truncated, infos, _LAST)
        try:
            return self._successors(observation, truncated, truncated, infos, _LAST)
        except SpaceError as error:
            cure = "A VecEnvWrapper that changes the observations must change that one too."
            raise EnvError(f"info[{_LAST!r}] does not fit: {error}", detail=cure) from None

    def _life_lost(self, terminated: Array, infos: Sequence[Info]) -> Array | None:
        if self._ours is not None:
            lost = [LIFE_LOST in info and "episode" not in info for info in infos]
            return np.array(lost) if True in lost else None
        if not (self._has_lives and terminated.any()):
            return None
        return terminated & [info.get("lives", 0) > 0 and "episode" not in info for info in infos]

    def _mask(self, fresh: Array, infos: Sequence[Info]) -> Array | None:
        if self._ours is not None:
            return self._base.action_masks()
        if self._has_mask_method:
            return self._masks(self.given.env_method("action_masks"))
        reset_infos = getattr(self._base, "reset_infos", [{}] * self.n_envs)
        current = ((reset_infos if new else infos)[i] for i, new in enumerate(fresh.tolist()))
        return self._masks([info.get("action_mask") for info in current])

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        if name in ("reset", "step"):
            self.driven_by = None
        with blaming():
            return list(self.given.env_method(name, *args, indices=list(indices), **kwargs))

    def render(self) -> Sequence[Any]:
        return self.given.get_images()


def _all_have(env: Any, name: str) -> bool:
    """A hand-written `VecEnv` may have a stub for `get_attr`, which fails or finds anything."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return bool(env.has_attr(name) and not env.has_attr("no_such_attribute"))
    return False
