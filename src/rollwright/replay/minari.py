"""Minari's datasets, as dictionaries of arrays."""

import json
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rollwright.envs import values
from rollwright.errors import RollwrightError, SpaceError, StorageError, import_extra
from rollwright.maths.layout import Layout
from rollwright.memory import require_memory
from rollwright.storage import manifests, text

_ID = re.compile(r"[-\w/]+-v\d+")
_METADATA = "metadata.json"


def open_dataset(name: str) -> Any:
    """The local dataset with this id, or in this folder."""
    folder = _data_folder(Path(name))
    if folder is None and not _ID.fullmatch(name):
        raise StorageError(f"There is no file or Minari dataset at {name}.")
    minari = import_extra("minari", f"The dataset {name}", "minari")
    try:
        folder = folder or _data_folder(minari.storage.get_dataset_path(name))
        if folder is None:
            raise StorageError(
                f"There is no local Minari dataset {name}. To fetch it: minari download {name}"
            )
        _require_safe(folder)
        return minari.MinariDataset(folder)
    except RollwrightError:
        raise
    except Exception as error:
        raise StorageError(f"Minari cannot open {name}: {error!r:.300}") from error


def _data_folder(path: Path) -> Path | None:
    is_file = os.path.isfile  # which, unlike Path's, takes a name of any length
    return next((each for each in (path, path / "data") if is_file(each / _METADATA)), None)


def _require_safe(folder: Path) -> None:
    metadata = json.loads(text.read(folder / _METADATA, text.LARGEST_TABLE))
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise StorageError(
            f"{folder / _METADATA} does not give its spaces, so Minari would import and call what "
            "its env_spec names. If you trust it, pass the result of minari.load_dataset."
        )
    stored = sum(file.stat().st_size for file in folder.rglob("*"))
    manifests.count(metadata["total_episodes"], "total_episodes", most=stored)
    if metadata["data_format"] == "hdf5":  # whose arrays may be far larger than the file
        sizes = []
        with import_extra("h5py", "This dataset", "minari").File(folder / "main_data.hdf5") as file:
            file.visititems(lambda _, item: sizes.append(_claimed(item)))
        require_memory(sum(sizes), "main_data.hdf5", error=ValueError)


def _claimed(item: Any) -> int:
    """The bytes of an array in HDF5. An empty one could claim any number of rows."""
    shape = getattr(item, "shape", None)
    return 0 if shape is None else math.prod(filter(None, shape)) * item.dtype.itemsize


def fields_of(dataset: Any, actions: Layout, infos: Collection[str] | None) -> dict[str, Any]:
    """The transitions of all its episodes, as `rw.collect` names them, with these infos or all."""
    try:
        episodes = [_fields_of(episode, actions, infos) for episode in dataset.iterate_episodes()]
        if not episodes:
            raise SpaceError("There are no transitions: the Minari dataset is empty.")
        common = set.intersection(*(set(episode["extras"]) for episode in episodes))
        for episode in episodes:
            episode["extras"] = {name: episode["extras"][name] for name in common}
        return jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
    except RollwrightError:
        raise
    except Exception as error:
        raise StorageError(f"The Minari dataset is damaged: {error!r:.300}") from error


def _fields_of(episode: Any, actions: Layout, wanted: Collection[str] | None) -> dict[str, Any]:
    count = len(episode.rewards)
    is_cut = (np.arange(count) == count - 1) & ~np.asarray(episode.terminations, bool)
    infos = {k: v for k, v in (episode.infos or {}).items() if wanted is None or k in wanted}
    extras = {  # the numeric infos, without that of the reset
        name: rows[len(rows) - count :].astype(np.float32)
        for name, rows in infos.items()
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf" and len(rows) >= count
    }
    if actions.options and "action_mask" in infos:
        extras |= _masks(infos["action_mask"], count, actions)
    return {
        "observations": jax.tree.map(lambda rows: rows[:-1], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": jax.tree.map(lambda rows: rows[1:], episode.observations),
        "terminations": episode.terminations,
        "truncations": np.asarray(episode.truncations, bool) | is_cut,
        "extras": extras,
    }


def _masks(rows: Any, count: int, actions: Layout) -> dict[str, Any]:
    """Like observations, masks are one more than the steps: each is for the action after it."""
    recorded = len(jax.tree.leaves(rows)[0])
    masks = values.read_mask(actions, rows, (recorded,))
    if recorded == count:  # that of the reset was not kept
        masks = np.concatenate([np.ones_like(masks[:1]), masks])
    return {"action_mask": masks[:-1], "next_action_mask": masks[1:]}
