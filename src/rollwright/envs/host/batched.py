"""What the adapters of other libraries' vector environments have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import HostEnvs, Info, stacked_masks
from rollwright.envs.values import Array, read_mask, read_numbers, read_observation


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
