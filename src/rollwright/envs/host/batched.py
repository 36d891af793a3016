"""What the adapters of other libraries' vector environments have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import RAW_REWARD, HostEnvs, Info, stacked_masks
from rollwright.envs.host.scoring import RewardTap, add_reporters
from rollwright.envs.host.wrappers import innermost, local_envs
from rollwright.envs.stacking import stacking_of
from rollwright.envs.values import Array, read_mask, read_numbers, read_observation
from rollwright.maths.layout import Spaces


class BatchedInfos(Sequence[Info]):
    """A dictionary of batches, read as one dictionary for each environment, on demand.

    As in Gymnasium, `"_name"` says which environments have `"name"`.
    """

    def __init__(self, infos: Info, n_envs: int) -> None:
        self._infos, self._n_envs = infos, n_envs

    def __len__(self) -> int:
        return self._n_envs

    def __getitem__(self, index: Any) -> Any:
        if index >= self._n_envs:
            raise IndexError(index)
        return self._row(self._infos, index)

    def _row(self, infos: Info, index: int) -> dict[str, Any]:
        row = {}
        for name, batch in infos.items():
            is_flags = name.startswith("_") and name[1:] in infos
            if is_flags or (f"_{name}" in infos and not infos[f"_{name}"][index]):
                continue
            if isinstance(batch, Mapping):
                row[name] = self._row(batch, index)
            elif hasattr(batch, "__len__") and np.shape(batch)[:1] == (self._n_envs,):
                row[name] = batch[index]
        return row


class BatchedEnvs(HostEnvs):
    """Environments that arrive as one object, which returns whole batches."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return getattr(self.given, "metadata", {})

    def sources(self) -> Sequence[Any]:
        return [layer for env in (self.given, *local_envs(self.given)) for layer in innermost(env)]

    def _observation(self, batch: Any) -> Any:
        return read_observation(self.spaces.observation, batch, (self.n_envs,))

    def _column(self, label: str, batch: Any, dtype: Any) -> Array:
        return read_numbers(label, batch, (self.n_envs,), (self.n_envs,)).astype(dtype)

    def _replacing(self, batch: Any, rows: Mapping[int, Any]) -> Any:
        """A copy of a batched observation, with other observations in some rows."""
        layout = self.spaces.observation
        arrays = [array.copy() for array in layout.split(batch)]
        for index, observation in rows.items():
            leaves = layout.split(read_observation(layout, observation))
            for array, leaf in zip(arrays, leaves, strict=True):
                array[index] = leaf
        return layout.join(arrays)

    def _masks(self, masks: Sequence[Any]) -> Array | None:
        action = self.spaces.action
        return stacked_masks([None if mask is None else read_mask(action, mask) for mask in masks])


class WrappedBatch(BatchedEnvs):
    """A vector that may lie in wrappers, and may hold environments that lie in theirs."""

    def __init__(self, vector: Any, spaces: Spaces) -> None:
        self.given, self.n_envs, self.spaces = vector, vector.num_envs, spaces
        self.stacking = stacking_of(vector)
        self._tap = RewardTap.beneath(vector)
        self._are_rewards_reported = add_reporters(vector)

    def _step(self, actions: Any) -> Any:
        step = self.given.step
        return step(actions) if self._tap is None else self._tap.call(step, actions)

    def _raw_reward(self, reward: Array, infos: Sequence[Info]) -> Array:
        """Of the latest step, from beneath all wrappers."""
        raw = reward if self._tap is None else self._tap.take(reward)
        if not self._are_rewards_reported:
            return raw
        return np.array([info.get(RAW_REWARD, own) for info, own in zip(infos, raw, strict=True)])

    def _successors(
        self, observation: Any, ended: Array, truncated: Array, infos: Sequence[Info], key: str
    ) -> tuple[Any, Array]:
        """For a vector that has already reset: the true successors, and which were truncated.

        An ending whose observation is not in the info has nothing to bootstrap from.
        """
        finals = {i: infos[i].get(key) for i in np.flatnonzero(ended).tolist()}
        known = {i: final for i, final in finals.items() if final is not None}
        are_known = [i in known for i in range(self.n_envs)]
        return self._replacing(observation, known), truncated & are_known
