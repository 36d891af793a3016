"""Reading a track from a table of numbers, as people and spreadsheets save them."""

import csv
import functools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError, StorageError, spell_checked, unknown
from rollwright.skills.dumps import FIELDS, dump_rows, is_dump
from rollwright.storage import text as text_files
from rollwright.storage.atomic import PathLike

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I)
_GROUPED = re.compile(r"[-+]?\d{1,3}([,. '’\u202f]\d{3})+([.,]\d+)?")
_FAULT = r"#[A-Z#]"  # how a spreadsheet's errors start, which must not pass for comments
_COUNTERS = ("", "t", "time", "frame", "step", "index")
_SEPARATORS = ("\t", ";", "|", ",", " ")

Line = tuple[int, str]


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
    are read, but for a first one that the header calls t, time, frame, step, index or nothing.
    """
    if decimal not in (None, ".", ","):
        raise SettingError(f'decimal must be "." or ",", got {decimal!r}.')
    if separator is not None and (len(separator) != 1 or separator == decimal):
        raise SettingError("separator must be one character, and not the decimal mark.")
    lines = _lines(Path(path))
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0][1], re.I):  # as Excel writes it
        separator, lines = separator or declared[1], lines[1:] or lines
    if is_dump(lines):
        rows = dump_rows(path, lines)
    else:
        separator = separator or _separator(path, lines, decimal)
        rows = [(number, _cells(path, number, text, separator)) for number, text in lines]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    first = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if first is None:
        raise StorageError(f"{path}, line {lines[-1][0]}: the file ends without a row of numbers.")
    first = _past_titles(rows, first)
    width = len(rows[first][1])
    header = rows[first - 1][1] if first and len(rows[first - 1][1]) == width else []
    chosen = _chosen(columns, header, rows[first:])
    points, mark = [], decimal or ("." if separator == "," else None)
    for number, cells in rows[first:]:
        if len(cells) != width:
            raise StorageError(
                f"{path}, line {number}: it has {len(cells)} columns, but line {rows[first][0]} "
                f"has {width}."
            )
        texts = [cells[index] for index in chosen]
        if decimal is None and separator == "," and any("," in text for text in texts):
            mark = ","  # in quotes
        mark = mark or next((m for text in texts for m in ".," if m in text), None)
        try:
            points.append([_number(text, mark) for text in texts])
        except ValueError as problem:
            raise StorageError(f"{path}, line {number}: {problem}.") from None
    if decimal is None and mark == ",":
        _refuse_thousands(path, rows[first:], chosen)
    return Track(np.array(points), [header[index] for index in chosen] if header else [])


def _lines(path: Path) -> list[Line]:
    text = text_files.read(path, text_files.LARGEST_TABLE, errors="replace")  # numbers are ASCII
    text = text.replace("\u2212", "-").replace("\xa0", " ").rstrip("\x1a")
    numbered = enumerate(re.split(r"\r\n?|\n", text), 1)
    lines = [(n, line) for n, line in numbered if not re.match(rf"\s*($|(?!{_FAULT})#)", line)]
    if not lines:
        raise StorageError(f"{path} is empty.")
    return lines


def _separator(path: PathLike, lines: list[Line], decimal: str | None) -> str:
    """By the last lines, which are data."""
    sample = [re.sub(r'"[^"]*"', "0", text).strip(" ") for _, text in lines[-50:]]
    sample = [text for text in sample if _is_data(re.split(r"[\t;|, ]+", text.strip()))] or sample
    if all(re.fullmatch(r"\s*[\d,eE+-]*\d( +[\d,eE+-]*\d)+\s*", text) for text in sample):
        return " "
    usable = (each for each in _SEPARATORS if each != decimal)
    separator = next((each for each in usable if any(each in text for text in sample)), ";")
    if separator != "," or decimal is not None:
        return separator
    data = [(n, text.strip()) for n, text in lines if _is_data(text.split(","))]
    if not data or not all(re.fullmatch(r"[-+]?\d+(,\d+)?", text) for _, text in data):
        return ","
    # Two columns of whole numbers, or one with decimal commas?
    above = [text for number, text in lines if number < data[0][0]]
    if above and "," in above[-1]:
        return ","
    advice = 'Say which with --separator "," or --decimal ",".'
    if above and " " not in above[-1].strip():  # one column's name
        return ";"
    for number, text in data:
        if "," not in text or re.search(r",0\d|^-0,", text):
            problem = "looks like one column with decimal commas, but could be two"
            raise StorageError(f"{path}, line {number}: this file {problem}. {advice}")
    warnings.warn(
        f"{path}, line {data[0][0]}: {data[0][1]} is read as two columns, not as one number with "
        f"a decimal comma. {advice}",
        stacklevel=4,
    )
    return ","


def _cells(path: PathLike, number: int, text: str, separator: str) -> list[str]:
    text = text.strip() if separator == " " else text
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
    except (csv.Error, ValueError) as error:
        raise StorageError(f"{path}, line {number}: {error}.") from None
    return [cell.strip() for cell in cells]


def _is_data(cells: Sequence[str]) -> bool:
    """Whether a row has a number. One with a slip in it must not pass for a title."""
    bare = (cell.strip().strip('"') for cell in cells)
    return any(_NUMBER.fullmatch(cell) or re.match(_FAULT, cell) for cell in bare)


def _past_titles(rows: list[tuple[int, list[str]]], first: int) -> int:
    """A title may hold a number, as in `Run,2`. It shows itself by the header below it."""
    for index in range(first, min(first + 10, len(rows) - 1)):
        cells = rows[index][1]
        if all(_NUMBER.fullmatch(cell) for cell in cells if cell):
            break
        if not _is_data(cells) and _is_data(rows[index + 1][1]):
            return index + 1
    return first


def _chosen(
    columns: Sequence[str], header: list[str], rows: list[tuple[int, list[str]]]
) -> list[int]:
    width = len(rows[0][1])
    if not columns:
        filled = []
        for index in range(width):  # but for text, and what a trailing separator leaves
            cells = [row[index] for _, row in rows if index < len(row)]
            is_grouped = any(map(_GROUPED.fullmatch, cells))  # to be refused, not passed over
            if _is_data(cells) or is_grouped or (header and header[index] and not any(cells)):
                filled.append(index)
        counts = header and len(filled) > 1 and header[filled[0]].lower() in _COUNTERS
        return filled[1:] if counts else filled
    known = {str(i + 1): i for i in range(width)} | {name: i for i, name in enumerate(header)}
    names = [columns] if isinstance(columns, str) else [*map(str, columns)]
    objects = {name: [f"{name}.{field}" for field in FIELDS[:2]] for name in names}
    names = [
        each for name in names for each in (objects[name] if objects[name][0] in known else [name])
    ]
    for name in (name for name in names if name not in known):
        raise SettingError(unknown("column", name, known))
    return [known[name] for name in names]


@functools.lru_cache(4096)  # a recording repeats few values many times
def _number(text: str, mark: str | None) -> float:
    if not _NUMBER.fullmatch(text):
        if _GROUPED.fullmatch(text):
            raise ValueError(f"{text[:40]} has its thousands grouped. Save the file without that")
        raise ValueError(f"{text[:40]!r} is not a number" if text else "a cell is empty")
    if (other := "," if mark == "." else ".") in text:
        raise ValueError(f"{text} has {other!r}, but the decimal mark is {mark!r}")
    value = float(text.replace(",", "."))
    if not np.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return value


def _refuse_thousands(path: PathLike, rows: list[tuple[int, list[str]]], chosen: list[int]) -> None:
    """Commas that always have three digits after them, among whole numbers, may group thousands."""
    cells = [(number, row[index]) for number, row in rows for index in chosen]
    marked = [(number, text) for number, text in cells if "," in text]
    if marked and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for _, text in marked):
        number, text = marked[0]
        raise StorageError(
            f"{path}, line {number}: the comma in {text} may mark decimals or thousands. Pass "
            '--decimal "," if it marks decimals, or else save the file without grouping.'
        )
