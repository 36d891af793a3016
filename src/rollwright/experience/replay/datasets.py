"""Transitions from wherever they are kept: in memory, in files, or in a Minari dataset."""

import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.errors import SpaceError, StorageError, import_extra
from rollwright.experience.replay import files, intake
from rollwright.experience.replay.assembly import Parts
from rollwright.experience.replay.shelf import Run, Shelf
from rollwright.maths.layout import Spaces
from rollwright.storage import checkpoint, npz

_MINARI_ID = re.compile(r"[-\w/]+-v\d+")


def runs_of(source: Any, spaces: Spaces) -> Iterator[Run]:
    """The checked rows of anything that `Buffer.extend` takes."""
    if isinstance(source, str | os.PathLike):
        source = _open(os.fspath(source))
    source = getattr(source, "shelf", source)
    if isinstance(source, Shelf):
        spaces.require(source.store.spaces, "other replay", "replay")
        return source.runs()
    if hasattr(source, "iterate_episodes"):
        source = _from_minari(source)
    return iter([intake.read_dataset(spaces, source)])


def _open(name: str) -> Any:
    for path in filter(Path.is_file, (Path(name), Path(f"{name}.zip"))):
        return _saved_shelf(path) if _is_checkpoint(path) else _nested(npz.read(path))
    folders = (Path(name), Path(name) / "data")
    folder = next((each for each in folders if (each / "metadata.json").is_file()), None)
    if folder is None and not _MINARI_ID.fullmatch(name):
        raise StorageError(f"There is no file or Minari dataset at {name}.")
    minari = import_extra("minari", f"The dataset {name}", "minari")
    try:
        return minari.load_dataset(name) if folder is None else minari.MinariDataset(folder)
    except FileNotFoundError:
        raise StorageError(
            f"There is no local Minari dataset {name}. To fetch it: minari download {name}"
        ) from None
    except Exception as error:
        raise StorageError(f"Minari cannot open {name}: {error}") from error


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return path.suffix == ".zip"  # its reader says what is wrong


def _saved_shelf(path: Path) -> Shelf:
    with checkpoint.opened(path) as saved, checkpoint.interpreting(path):
        if (layout := saved.manifest.get("replay")) is None:
            raise StorageError(f"{path} holds no replay.")
        store = files.saved_store(layout, files.saved_spaces(saved))
        shelf = Shelf(store, Parts(), 0, jax.devices()[0])
        files.unpack(layout, saved.shards, shelf)
        return shelf


def _nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Names such as `observations/position` stand for the parts of a Dict or a Tuple."""
    tree: dict[Any, Any] = {}
    for name, array in arrays.items():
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


def _from_minari(dataset: Any) -> dict[str, Any]:
    episodes = []
    for episode in dataset.iterate_episodes():
        steps = np.arange(len(episode.rewards))
        is_cut = (steps == len(steps) - 1) & ~np.asarray(episode.terminations, bool)
        episodes.append(
            {
                "observations": jax.tree.map(lambda rows: rows[:-1], episode.observations),
                "actions": episode.actions,
                "rewards": episode.rewards,
                "next_observations": jax.tree.map(lambda rows: rows[1:], episode.observations),
                "terminations": episode.terminations,
                "truncations": np.asarray(episode.truncations, bool) | is_cut,
                "extras": _of_steps(episode.infos or {}, len(steps)),
            }
        )
    if not episodes:
        raise SpaceError("There are no transitions: the Minari dataset is empty.")
    common = set.intersection(*(set(episode["extras"]) for episode in episodes))
    for episode in episodes:
        episode["extras"] = {name: episode["extras"][name] for name in common}
    return jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)


def _of_steps(infos: dict[str, Any], count: int) -> dict[str, Any]:
    """The numeric infos, without that of the reset."""
    return {
        name: rows[-count:].astype(np.float32)
        for name, rows in infos.items()
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf" and len(rows) >= count
    }
