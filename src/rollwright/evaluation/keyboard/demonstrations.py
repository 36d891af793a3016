"""The file that keyboard play adds to."""

import time
from pathlib import Path

import numpy as np

from rollwright.envs.values import Array, action_for_environment
from rollwright.errors import SettingError, SpaceError, StorageError
from rollwright.maths.layout import Layout, Spaces
from rollwright.replay.datasets import stretches_of
from rollwright.storage import zips
from rollwright.storage.atomic import replacing, require_writable
from rollwright.transition import Transition

_LEAST_PAUSE, _PATIENCE = 5.0, 20  # seconds between saves; and saving takes at most a twentieth


class Demonstrations:
    """An `.npz` as `demonstrations=` reads it. What it holds already stays."""

    def __init__(self, path: Path, spaces: Spaces) -> None:
        if path.suffix != ".npz":
            raise SettingError(f"The file of demonstrations must end in .npz, got {path}.")
        require_writable(path)
        self._path, self._spaces, self._due = path, spaces, time.monotonic() + _LEAST_PAUSE
        self._blocks: list[dict[str, Array]] = []
        self.added = 0
        """Steps that are new."""
        if path.exists():
            try:
                stretches_of(path, spaces)
            except SpaceError as error:
                raise StorageError(
                    f"{path} holds other data, and is left as it is. {error}"
                ) from None
            self._blocks.append(zips.read_npz(path))

    def add(self, step: Transition) -> None:
        """One step of one environment. Now and then this saves, in case the process is killed."""
        seen, actions = self._spaces
        row = {
            **_named("observations", seen, step.observation),
            **_named("actions", actions, action_for_environment(actions, step.action)),
            **_named("next_observations", seen, step.next_observation),
            "rewards": step.reward,
            "terminations": step.terminated,
            "truncations": step.truncated,
            **{f"extras/{name}": array for name, array in step.extras.items()},
        }
        if self._blocks and (odd := sorted(row.keys() ^ self._blocks[0].keys())):
            raise StorageError(
                f"{self._path} and this game differ in {odd[0]}. Choose another file."
            )
        self._blocks.append({name: np.array(array) for name, array in row.items()})
        self.added += 1
        if time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        """The episode under way counts as truncated."""
        if not self.added:
            return
        began = time.monotonic()
        arrays = {name: np.concatenate([b[name] for b in self._blocks]) for name in self._blocks[0]}
        self._blocks, cuts = [arrays], arrays["truncations"].copy()
        cuts[-1] = cuts[-1] or not arrays["terminations"][-1]
        with replacing(self._path) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays | {"truncations": cuts})
        self._due = time.monotonic() + max(_LEAST_PAUSE, _PATIENCE * (time.monotonic() - began))


def _named(field: str, layout: Layout, value: object) -> dict[str, Array]:
    return {"/".join([field, *map(str, leaf.path)]): part for leaf, part in layout.pairs(value)}
