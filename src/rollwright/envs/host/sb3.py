"""Stable-Baselines3 `VecEnv`s, by duck typing."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import Info, Options, Seen, Stepped, blaming, refuse_options
from rollwright.envs.host.batched import BatchedEnvs
from rollwright.envs.stacking import stacking_of
from rollwright.envs.values import Array, take
from rollwright.maths.layout import Spaces


def is_vec_env(env: Any) -> bool:
    """Whether this object has the interface of SB3's `VecEnv`."""
    return all(hasattr(env, name) for name in ("num_envs", "step_wait", "observation_space"))


def find_vec_normalize(env: Any) -> Any:
    """The `VecNormalize` among an environment's wrappers, or None."""
    while env is not None and not hasattr(type(env), "get_original_reward"):
        env = getattr(env, "__dict__", {}).get("venv")
    return env


@contextlib.contextmanager
def frozen_statistics(env: Any, training_env: Any) -> Iterator[None]:
    """Keep a `VecNormalize` from learning for a while, with the training one's statistics."""
    wrapper, source = find_vec_normalize(env), find_vec_normalize(training_env)
    if wrapper is None:
        yield
        return
    if source is not None and source is not wrapper and hasattr(source, "obs_rms"):
        wrapper.obs_rms = copy.deepcopy(source.obs_rms)
    training, wrapper.training = wrapper.training, False
    try:
        yield
    finally:
        wrapper.training = training


class SB3VecEnv(BatchedEnvs):
    """Recovers the true last observations and the timeouts from the infos."""

    def __init__(self, env: Any) -> None:
        self.given, self.n_envs = env, env.num_envs
        self.spaces = Spaces.of(env.observation_space, env.action_space)
        self._normalizer = find_vec_normalize(env)
        self.stacking = stacking_of(env)
        self._has_lives = hasattr(env, "has_attr") and env.has_attr("was_real_done")  # EpisodicLife
        self._has_mask_method = hasattr(env, "has_attr") and env.has_attr("action_masks")

    def reset(self, seed: int | None, options: Options = None) -> Seen:
        refuse_options(options, "a VecEnv")
        with blaming():
            if seed is not None:
                self.given.seed(seed)
            observation = self._observation(self.given.reset())
            return Seen(observation, self._mask(np.ones(self.n_envs, bool), ()))

    def step(self, actions: Any) -> Stepped:
        with blaming():
            if self.spaces.action.is_nested:  # a VecEnv indexes its actions
                actions = [take(self.spaces.action, actions, i) for i in range(self.n_envs)]
            batch, reward, dones, infos = self.given.step(actions)
            observation = next_observation = self._observation(batch)
            ended = self._column("done", dones, bool)
            truncated = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
            if ended.any():
                finals = {
                    i: infos[i]["terminal_observation"] for i in np.flatnonzero(ended).tolist()
                }
                next_observation = self._replacing(observation, finals)
            return Stepped(
                next_observation,
                self._column("reward", reward, float),
                ended & ~truncated,
                truncated,
                infos,
                Seen(observation, self._mask(ended, infos)),
                None if self._normalizer is None else self._normalizer.get_original_reward(),
                life_lost=self._life_lost(ended & ~truncated, infos),
            )

    def _life_lost(self, terminated: Array, infos: Sequence[Info]) -> Array | None:
        if not (self._has_lives and terminated.any()):
            return None
        return terminated & [info.get("lives", 0) > 0 and "episode" not in info for info in infos]

    def _mask(self, fresh: Array, infos: Sequence[Info]) -> Array | None:
        if self._has_mask_method:
            return self._masks(self.given.env_method("action_masks"))
        base = getattr(self.given, "unwrapped", self.given)
        reset_infos = getattr(base, "reset_infos", [{}] * self.n_envs)
        return self._masks(
            [(reset_infos if fresh[i] else infos)[i].get("action_mask") for i in range(self.n_envs)]
        )

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        with blaming():
            return list(self.given.env_method(name, *args, indices=list(indices), **kwargs))

    def render(self) -> Sequence[Any]:
        return self.given.get_images()
