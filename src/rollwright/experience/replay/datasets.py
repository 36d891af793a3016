"""Transitions from wherever they are kept: in memory, in files, or in a Minari dataset."""

import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rollwright.errors import SpaceError
from rollwright.experience.replay import files, intake, minari_datasets
from rollwright.experience.replay.shelf import Run, Shelf
from rollwright.maths.layout import Spaces
from rollwright.storage import npz


def runs_of(source: Any, spaces: Spaces, infos: Collection[str] | None = None) -> Iterator[Run]:
    """The checked rows of anything that `Buffer.extend` takes.

    Minari records every info of an environment. Any `infos` name those that become extras.
    """
    if isinstance(source, str | os.PathLike):
        source = _open(os.fspath(source))
    source = getattr(source, "_shelf", source)
    if isinstance(source, Shelf):
        spaces.require(source.store.spaces, "other replay", "replay")
        return source.runs()
    if hasattr(source, "iterate_episodes"):
        source = minari_datasets.fields_of(source, spaces.action, infos)
    return iter([intake.read_dataset(spaces, source)])


def _open(name: str) -> Any:
    for path in map(Path, filter(os.path.isfile, (name, f"{name}.zip"))):
        return files.load_rows(path) if _is_checkpoint(path) else _nested(npz.read(path))
    return minari_datasets.open_dataset(name)


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist())
    except Exception:  # noqa: BLE001 - its reader says what is wrong
        return path.suffix == ".zip"


def _nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Names such as `observations/position` stand for the parts of a Dict or a Tuple."""
    tree: dict[Any, Any] = {}
    for name, array in sorted(arrays.items()):  # a name comes before those that it starts
        *steps, last = name.split("/")
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, _Parts())
            if not isinstance(branch, _Parts):
                raise SpaceError(f"The data has both {step!r} and {name!r}.")
        branch[last] = array
    return tree


class _Parts(dict[Any, Any]):
    def __missing__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self[str(index)]
        raise KeyError(index)
