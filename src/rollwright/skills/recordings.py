"""Recorded play of an object environment, and its two file formats."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.values import Array, read_any
from rollwright.errors import SettingError, SpaceError, StorageError
from rollwright.skills.dumps import FIELDS
from rollwright.skills.scene import ROOT
from rollwright.skills.tracks import read_track
from rollwright.storage.atomic import PathLike, replacing

_START = "episode_start"


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """Each object's `(frames, 3)` track, or a group's `(frames, n, 3)`; and what was done."""

    objects: Mapping[str, Array]
    actions: Array
    """The one chosen at each frame."""
    starts: Array
    """Whether a frame is the first of an episode."""

    def __post_init__(self) -> None:
        for name, track in self.objects.items():
            shape = np.shape(track)
            if len(shape) not in (2, 3) or (shape[0], shape[-1]) != (len(self), 3):
                raise SpaceError(
                    f"{name} has shape {shape}, but needs ({len(self)}, 3) or ({len(self)}, n, 3)."
                )

    def __len__(self) -> int:
        return len(self.actions)

    @classmethod
    def of(cls, *experiences: Any) -> "Recording":
        """From what `rw.collect` gave."""
        if not (experiences and isinstance(experiences[0].observations, Mapping)):
            raise SpaceError("A recording needs experience with a Dict of objects as observations.")
        objects = {
            name: np.concatenate([read_any(name, each.observations[name]) for each in experiences])
            for name in experiences[0].observations
            if name != ROOT
        }
        actions = np.concatenate([each.actions for each in experiences])
        return cls(objects, actions, np.concatenate([each.episode_starts for each in experiences]))

    @classmethod
    def read(cls, path: PathLike) -> "Recording":
        """From a dump or a CSV file. Names that count up from 0, such as Block0, form a group."""
        points, names = read_track(path)
        columns = dict(zip(names, points.T, strict=False))
        if len(columns) < len(names):
            raise StorageError(f"{path} has {max(names, key=names.count)} twice in its header.")
        actions = columns.get(ROOT, columns.get(f"{ROOT}.attribute"))
        owners = dict.fromkeys(name.rpartition(".")[0] for name in names if "." in name)
        owners.pop(ROOT, None)
        if actions is None or not owners or (actions % 1).any():
            raise StorageError(
                f"{path} is not a recording. That has a column {ROOT} of whole numbers, and for "
                f"each object NAME.{', NAME.'.join(FIELDS)}."
            )
        for missing in (f"{o}.{f}" for o in owners for f in FIELDS if f"{o}.{f}" not in columns):
            raise StorageError(f"{path} has no column {missing}.")
        tracks = {o: np.stack([columns[f"{o}.{field}"] for field in FIELDS], 1) for o in owners}
        starts = (columns.get(_START, 0) != 0) | (np.arange(len(points)) == 0)
        return cls(_grouped(tracks), actions.astype(int), starts)

    def write(self, path: PathLike) -> None:
        """As CSV if the name ends in .csv, or else as a dump, which has no episode starts."""
        members = dict(self._members())
        texts = (
            [
                [f"{value!s}".removesuffix(".0") for value in track[frame]]
                for track in members.values()
            ]
            for frame in range(len(self))
        )
        is_table = Path(path).suffix.lower() == ".csv"
        for name in (name for name in members if not is_table and re.search(r"[\t\r\n]", name)):
            raise SettingError(f"A dump cannot hold the name {name!r}. Write a .csv file.")
        with replacing(Path(path)) as file:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            table = csv.writer(text, lineterminator="\n")
            if is_table:
                table.writerow([_START, ROOT, *(f"{n}.{f}" for n in members for f in FIELDS)])
            for start, action, cells in zip(self.starts, self.actions, texts, strict=True):
                if is_table:
                    table.writerow([int(start), action, *(each for cell in cells for each in cell)])
                else:
                    fields = (f"{n}:{' '.join(c)}" for n, c in zip(members, cells, strict=True))
                    print(*fields, f"{ROOT}:0 0 {action}", sep="\t", file=text)
            text.detach()

    def _members(self) -> Iterator[tuple[str, Array]]:
        seen = set()
        for name, track in self.objects.items():
            rows = np.reshape(track, (len(self), -1, 3)).swapaxes(0, 1)
            for index, member in enumerate(rows):
                label = name if np.ndim(track) == 2 else f"{name}{index}"
                if label in seen:
                    raise SettingError(f"Two objects would both be written as {label}.")
                seen.add(label)
                yield label, member


def _grouped(tracks: dict[str, Array]) -> dict[str, Array]:
    objects: dict[str, Array] = {}
    while tracks:
        name = next(iter(tracks))
        stem, members = name.removesuffix("0"), list[Array]()
        while stem and stem not in tracks | objects and f"{stem}{len(members)}" in tracks:
            members.append(tracks.pop(f"{stem}{len(members)}"))
        objects |= {stem: np.stack(members, 1)} if members else {name: tracks.pop(name)}
    return objects
