"""Recorded play of an object environment, and its two file formats."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.values import Array, read_any
from rollwright.errors import SettingError, SpaceError, StorageError
from rollwright.skills.scene import ROOT
from rollwright.skills.tracks import FIELDS, read_table
from rollwright.storage.atomic import PathLike, replacing
from rollwright.storage.tables import has_number

_START = "episode_start"
_COLUMN = re.compile(rf"(.+)[-._ ]({'|'.join(FIELDS)})", re.IGNORECASE | re.DOTALL)


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """Recorded play of an object environment, to propose edges from."""

    objects: Mapping[str, Array]
    """By name: an object's `(frames, 3)` rows, columns and attributes, or a group's
    `(frames, n, 3)`."""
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
        """One recording from any number of results of `rw.collect`, one after another."""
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
        table = read_table(path)
        spelt = [_spelt(name) for name in table.names]
        places = [
            index
            for index, name in enumerate(spelt)
            if name in (ROOT, _START)
            or (_COLUMN.fullmatch(name) and has_number(table.column(index)))
        ]
        names = [spelt[index] for index in places]
        columns = dict(zip(names, table.numbers(places).T, strict=True)) if places else {}
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise StorageError(
                f"{path} has {twice[0]} twice in its header, the line above its numbers."
            )
        actions = columns.get(ROOT, columns.get(f"{ROOT}.attribute"))
        owners = dict.fromkeys(found[1] for found in map(_COLUMN.fullmatch, names) if found)
        owners.pop(ROOT, None)
        if actions is None or not owners or ((actions % 1 != 0) | (abs(actions) >= 2**31)).any():
            raise StorageError(
                f"{path} is not a recording. That has a column {ROOT} of whole numbers, and for "
                f"each object NAME.{', NAME.'.join(FIELDS)}."
            )
        if missing := [f"{o}.{f}" for o in owners for f in FIELDS if f"{o}.{f}" not in columns]:
            raise StorageError(f"{path} has no column {missing[0]}.")
        tracks = {o: np.stack([columns[f"{o}.{field}"] for field in FIELDS], 1) for o in owners}
        starts = (columns.get(_START, 0) != 0) | (np.arange(len(actions)) == 0)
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
        if unfit := [name for name in members if not is_table and re.search(r"[\t\r\n]", name)]:
            raise SettingError(f"A dump cannot hold the name {unfit[0]!r}. Write a .csv file.")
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


def _spelt(name: str) -> str:
    """A column's name as we write it: `Ball Row` is `Ball.row`. Objects keep their spelling."""
    if found := _COLUMN.fullmatch(name):
        return f"{ROOT if found[1].lower() == ROOT.lower() else found[1]}.{found[2].lower()}"
    folded = re.sub(r"[-._ ]", "", name).lower().removesuffix("s")
    return {ROOT.lower(): ROOT, _START.replace("_", ""): _START}.get(folded, name)


def _grouped(tracks: dict[str, Array]) -> dict[str, Array]:
    """Whatever the order of the columns. A group takes the place of its member 0."""
    stems, groups = (name[:-1] for name in tracks if name.endswith("0")), {}
    taken: set[str] = set()
    for stem in sorted(stems, key=len):  # Block10 is one of Block's, before it is Block1's first
        if stem and stem not in tracks and f"{stem}0" not in taken:
            numbered = (f"{stem}{index}" for index in itertools.count())
            members = list(itertools.takewhile(lambda m: m in tracks and m not in taken, numbered))
            groups[members[0]] = stem, np.stack([tracks[name] for name in members], 1)
            taken.update(members)
    kept = (name for name in tracks if name in groups or name not in taken)
    return dict(groups.get(name, (name, tracks[name])) for name in kept)
