"""Our environments behind the interface of SB3's `VecEnv`, for scripts that step them by hand."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch, StepResult
from rollwright.envs.host.sb3 import is_vec_env
from rollwright.envs.host.scoring import Scores
from rollwright.envs.values import Array, action_for_environment, take
from rollwright.errors import SettingError
from rollwright.maths.layout import Layout

Indices = int | Iterable[int] | None


def sb3_infos(layout: Layout, result: StepResult) -> list[dict[str, Any]]:
    """Each environment's info, with the keys that SB3 adds."""
    infos = [dict(info) for info in result.infos]
    endings = zip(infos, result.terminated.tolist(), result.truncated.tolist(), strict=True)
    for index, (info, terminated, truncated) in enumerate(endings):
        info["TimeLimit.truncated"] = bool(truncated and not terminated)
        if terminated or truncated:
            info["terminal_observation"] = take(layout, result.next_observation, index)
    return infos


class VecEnv:
    """What `make_vec_env` and `get_env` return.

    An agent whose environments are stepped through this starts new episodes when it goes on.
    """

    def __init__(self, batch: EnvBatch, seed: int | None = None) -> None:
        self._batch, batch.vec_env = batch, self
        self.num_envs = batch.n_envs
        """How many environments there are."""
        self.observation_space = batch.spaces.observation.space
        """Of one environment."""
        self.action_space = batch.spaces.action.space
        """Of one environment."""
        if seed is not None:
            batch.next_seed = seed
        self._mask: Array | None = None
        self._scores = Scores(self.num_envs)
        if (sb3 := sys.modules.get("stable_baselines3.common.vec_env")) is not None:
            sb3.VecEnv.register(VecEnv)  # or its evaluate_policy takes this for one environment

    def seed(self, seed: int | None = None) -> None:
        """Seed the next reset."""
        self._batch.next_seed = seed

    @property
    def _next_seed(self) -> int | None:
        return self._batch.next_seed

    def reset(self) -> Any:
        """Start new episodes, and return their observations."""
        self._batch.driven_by = self
        observation, self._mask = self._batch.reset(self._next_seed)
        self._batch.next_seed, self._scores = None, Scores(self.num_envs)
        return observation

    def step(self, actions: Any) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Take one action in each, and give observations, rewards, dones and infos.

        Finished episodes are reset at once, and leave their `terminal_observation` in the info.
        """
        if self._batch.driven_by is not self:
            raise SettingError("Call reset() before step().")
        result = self._batch.step(action_for_environment(self._batch.spaces.action, actions))
        observation, self._mask = result.observed
        infos = sb3_infos(self._batch.spaces.observation, result)
        dones = result.terminated | result.truncated
        for index in self._scores.add(result, dones):
            reward, length = self._scores.finish(index, infos[index])
            infos[index].setdefault("episode", {"r": reward, "l": length})
        return observation, result.reward.astype(np.float32), dones, infos

    def env_is_wrapped(self, wrapper_class: type) -> list[bool]:
        """For SB3's `evaluate_policy`: `step` reports each episode, as its `Monitor` would."""
        return [wrapper_class.__name__ == "Monitor"] * self.num_envs

    def action_masks(self) -> Array | None:
        """The masks of the current observations, for `predict`."""
        return self._mask

    def get_images(self) -> Sequence[Any]:
        """One frame of each environment."""
        return self._batch.render()

    def render(self, mode: str | None = None) -> Any:
        """The first environment's frame. For a window, set `render_mode` in `env_kwargs`."""
        frame = self.get_images()[0]
        if mode == "human" and frame is not None:
            raise SettingError('To watch, pass env_kwargs={"render_mode": "human"}.')
        return frame

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each environment, or of those at `indices`."""
        if indices is None:
            indices = range(self.num_envs)
        chosen = [int(indices)] if isinstance(indices, int | np.integer) else list(indices)
        if not all(index in range(-self.num_envs, self.num_envs) for index in chosen):
            raise SettingError(f"indices must be from 0 to {self.num_envs - 1}, got {chosen}.")
        chosen = list(dict.fromkeys(int(index) % self.num_envs for index in chosen))
        if name in ("reset", "step") and not isinstance(self._batch.driven_by, VecEnv | None):
            self._batch.driven_by = self
        return assignments.call(self._batch, name, chosen, *args, **kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        """Read an attribute of each environment, or of those at `indices`."""
        return self.env_method("get_wrapper_attr", name, indices=indices)

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute of each environment, or of those at `indices`."""
        self.env_method("set_wrapper_attr", name, value, indices=indices)

    def close(self) -> None:
        """Release the environments."""
        self._batch.close()


def vec_env_of(batch: EnvBatch) -> Any:
    """The one `VecEnv` of these environments: the user's own, if they gave one."""
    if is_vec_env(batch.given):
        return batch.given
    return VecEnv(batch) if batch.vec_env is None else batch.vec_env
