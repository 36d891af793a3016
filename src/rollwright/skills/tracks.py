"""Reading tracks from tables as people save them, and from HyPE's dumps."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollwright.envs.values import Array
from rollwright.errors import SettingError, StorageError, spell_checked, unknown
from rollwright.storage import tables
from rollwright.storage.atomic import PathLike
from rollwright.storage.tables import Table

FIELDS = ("row", "column", "attribute")


def _field(text: str) -> tuple[str, list[str]] | None:
    """The name and three cells, if it has that form. A name of only digits is a time of day."""
    name, _, rest = text.rpartition(":")
    is_field = len(cells := rest.split()) == len(FIELDS) and re.search(r"[^\d\s]", name)
    return (name.strip(" "), cells) if is_field else None


def is_dump(lines: Sequence[tuple[int, str]]) -> bool:
    """By a line in the middle, since the first may be a title and the last may be cut short."""
    found = _field(lines[len(lines) // 2][1].strip().split("\t")[0])
    return bool(found and re.match(r"[-+.\d]", found[1][0]))


def dump_table(path: Path, lines: Sequence[tuple[int, str]], decimal: str | None) -> Table:
    """As a table with a header, each row on its own line. Fields may come in any order."""
    rows, first = [""] * lines[-1][0], 0
    names: list[str] = []
    for number, text in lines:
        texts = text.strip().split("\t")
        matches = [_field(each) for each in texts]
        if not first and not any(matches):
            continue  # a title
        if None in matches:
            field = texts[matches.index(None)][:40]
            raise StorageError(
                f"{path}, line {number}: {field!r} is not Name:row column attribute."
            )
        fields = dict(filter(None, matches))
        if not first:
            names, first = list(fields), number
        if len(fields) < len(matches):
            raise StorageError(f"{path}, line {number}: a name comes twice.")
        if odd := fields.keys() ^ set(names):
            raise StorageError(
                f"{path}, line {number}: {min(odd)} is not in both this and line {first}."
            )
        rows[number - 1] = "\t".join(cell for name in names for cell in fields[name])
    header = [f"{name}.{field}" for name in names for field in FIELDS]
    return Table(path, rows, 0, header, "\t", decimal)


_CLOCK = re.compile(
    r"(t|(elapsed[-_ ]?)?time([-_ ]?(stamp|step))?|(frame|step)s?|index|seconds|unnamed: 0)"
    r"([-_ /]+([mµun]?s|sec|seconds|no\.?|nr\.?|number|id|idx|index|#)| ?[\[(].*[\])])?",
    re.IGNORECASE,
)
_USUAL_NAME = re.compile(rf"{_CLOCK.pattern}|[xyz]|action|(.+[-._ ])?({'|'.join(FIELDS)})")


class Track(NamedTuple):
    """What `read_track` gives."""

    points: Array
    """The numbers, with shape `(steps, dimensions)`."""
    names: list[str]
    """The columns' names, or none if the file has no header."""


@spell_checked
def read_track(
    path: PathLike,
    columns: Sequence[str] = (),
    *,
    separator: str | None = None,
    decimal: str | None = None,
) -> Track:
    """Read a row for each step. The separator and the decimal mark are found unless given.

    `columns` are names, numbers from 1, or a recording's objects. By default all with numbers
    are read, but for those that the header calls time, frame, step, index or the like.
    """
    return track_in(read_table(path, separator, decimal), columns)[0]


def read_table(path: PathLike, separator: str | None = None, decimal: str | None = None) -> Table:
    """A track's or a recording's file, which has at least one row."""
    if decimal not in (None, ".", ","):
        raise SettingError(f'decimal must be "." or ",", got {decimal!r}.')
    if separator is not None and (len(separator) != 1 or separator == decimal):
        raise SettingError("separator must be one character, and not the decimal mark.")
    path = Path(path)
    lines = tables.read_lines(path)
    filled = [(number, line) for number, line in enumerate(lines, 1) if tables.is_content(line)]
    if not filled:
        raise StorageError(f"{path} is empty.")
    if is_dump(filled):
        return dump_table(path, filled, decimal)
    table = tables.parse(path, lines, _USUAL_NAME.fullmatch, separator=separator, decimal=decimal)
    if not table.rows:
        raise table.error(filled[-1][0], "the file ends without a row of numbers")
    return table


def track_in(table: Table, columns: Sequence[str]) -> tuple[Track, list[int]]:
    """The track, and the places of the columns that it was taken from."""
    numeric = [index for index in range(table.width) if tables.has_number(table.column(index))]
    clocks = [index for index in numeric if _is_clock(table, index, is_first=index == numeric[0])]
    for index in clocks:
        for (line, cells), cell in zip(table.rows, table.column(index), strict=True):
            if len(cells) <= index or cell.isalpha():  # a lost cell, or a row such as Total
                raise table.error(line, f"its {table.names[index] or 'index'} is not a number")
    default = [index for index in numeric if index not in clocks] or numeric[-1:]
    chosen = _named(table, columns) if columns else default
    names = [table.names[index] for index in chosen] if table.names else []
    return Track(table.numbers(chosen or [0]), names), chosen


def _is_clock(table: Table, index: int, *, is_first: bool) -> bool:
    """Whether a column counts the rows. Further right, t may be an angle, so it must rise."""
    if not table.names or (table.names[index] and not _CLOCK.fullmatch(table.names[index])):
        return False
    if is_first or len(table.names[index]) > 1:
        return True
    values = [tables.number_in(cell, tables.marks(cell)[:1] or ".") for cell in table.column(index)]
    steps = [b - a for a, b in itertools.pairwise(each for each in values if each is not None)]
    return all(step > 0 if table.names[index] else step == 1 for step in steps)


def _named(table: Table, columns: Sequence[str]) -> list[int]:
    numbers = {str(index + 1): index for index in range(table.width)}
    places = []
    for given in [columns] if isinstance(columns, str) else map(str, columns):
        fields = [f"{given}.{field}" for field in FIELDS[:2]]
        for name in [given] if table.find(fields[0]) is None else fields:
            place = table.find(name)
            if place is None and name not in numbers:
                raise SettingError(unknown("column", name, [*numbers, *table.names]))
            places.append(numbers[name] if place is None else place)
    return places
