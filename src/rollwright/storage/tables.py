"""Tables of numbers as people and spreadsheets save them: tracks, recordings and logs."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollwright.errors import StorageError, unknown
from rollwright.storage import text

_WORDS = r"[-+]?(nan|inf|infinity)"
_PLAIN = {
    mark: re.compile(rf"[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|{_WORDS}", re.IGNORECASE)
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '’_])\d{{3}}(\1\d{{3}})*([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


@functools.lru_cache(4096)  # a recording repeats few values many times
def number_in(text: str, mark: str) -> float | None:
    """The number, if `text` is one under this decimal mark. Its thousands may be grouped."""
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if _PLAIN[mark].fullmatch(text) else None


def marks(text: str) -> str:
    """The decimal marks under which `text` is a number: none, one or both."""
    return "".join(mark for mark in ".," if number_in(text, mark) is not None)


def is_grouped(text: str, mark: str) -> bool:
    """Whether it has its thousands grouped, under this decimal mark."""
    return bool(_GROUPED[mark].fullmatch(text))


def is_ambiguous(text: str) -> bool:
    """Whether its value depends on the decimal mark, as that of 1,234 does."""
    return len(marks(text)) == 2 and number_in(text, ".") != number_in(text, ",")


_FAULT = re.compile(r"#[A-Z#¡¿]")  # a spreadsheet's error, which must not pass for a comment
_COMMENT = re.compile(rf"\s*(```|\"?(?!{_FAULT.pattern})#)")
_UNIT = re.compile(
    r"[-–%°]?|[\[(].*[\])]|([kcmµμun]?[ms]|sec(ond)?s?|min|px|pixels?|deg(rees)?|rad|met(er|re)s?)"
    r"(/\S+)?"
)
_MISSING = ("", "na", "n/a", "#n/a", "none", "null")
_SAMPLE = 50  # lines, from which the layout is told


class Row(NamedTuple):
    """The cells that start on one line, without the spaces around them."""

    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of `lines[start:]`. What is above them is titles, comments and the header."""

    path: Path
    lines: list[str]
    start: int
    names: list[str]
    """The columns' names, or none if there is no header."""
    separator: str
    decimal: str | None = None

    @functools.cached_property
    def rows(self) -> list[Row]:
        """All but comments and empty ones."""
        return list(_rows(self.path, self.lines, self.start, self.separator))

    @functools.cached_property
    def width(self) -> int:
        """The number of columns."""
        return len(self.names) or (len(self.rows[0].cells) if self.rows else 0)

    def find(self, name: str) -> int | None:
        """The place of a column, by its very name or else in any letter case and spacing."""
        if name in self.names:
            return self.names.index(name)
        return next(
            (i for i, each in enumerate(self.names) if _folded(each) == _folded(name)), None
        )

    def column(self, index: int) -> list[str]:
        """The text of each row's cell."""
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def named(self, *names: str) -> np.ndarray:
        """A row of numbers for each of these columns, with NaN for a blank."""
        if not any(line.strip() for line in self.lines[self.start :]):
            return np.empty((len(names), 0))
        if not self.names:
            raise StorageError(f"{self.path} must start with the names of its columns.")
        for name in names:
            if self.find(name) is None:
                raise StorageError(f"{self.path}: {unknown('column', name, self.names)}")
        return self.numbers([self.find(name) or 0 for name in names], gaps=True).T

    def numbers(self, columns: Sequence[int], *, gaps: bool = False) -> np.ndarray:
        """With shape `(rows, columns)`. All must be finite, unless there may be `gaps`."""
        if gaps and (quickly := self._tidy_numbers(columns)) is not None:
            return quickly
        self._require_aligned(columns)
        cells = [(line, row[index]) for line, row in self.rows for index in columns]
        mark = self.decimal or self._decimal_mark(cells)
        values = [number_in(cell, mark) for _, cell in cells]
        for (line, cell), value in zip(cells, values, strict=True):
            if value is None and not (gaps and cell.lower() in _MISSING):
                raise self.error(line, _not_a_number(cell, mark))
            if value is not None and not (gaps or math.isfinite(value)):
                raise self.error(line, f"{cell} is not a finite number")
        return np.array(values, float).reshape(-1, len(columns))

    def error(self, line: int, problem: str) -> StorageError:
        """One that names the file and the line."""
        return StorageError(f"{self.path}, line {line}: {problem}.")

    def _tidy_numbers(self, columns: Sequence[int]) -> np.ndarray | None:
        """Far quicker, for a log as a program wrote it."""
        lines = [line for line in self.lines[self.start :] if line.strip(", \t")]
        body, counts = "".join(lines), {line.count(",") for line in lines}
        is_plain = self.separator == "," and not (self.decimal or '"' in body or "#" in body)
        if is_plain and counts == {self.width - 1}:
            for converters in (None, lambda cell: float(cell or "nan")):  # the first has no blanks
                with contextlib.suppress(ValueError):
                    return np.loadtxt(
                        lines, delimiter=",", usecols=columns, ndmin=2, converters=converters
                    )
        return None

    def _require_aligned(self, columns: Sequence[int]) -> None:
        """Spreadsheets may leave out the empty cells that end a row, or add some."""
        for line, cells in self.rows:
            if len(cells) <= max(columns) or any(cells[self.width :]):
                raise self.error(line, f"it has {len(cells)} cells, for {self.width} columns")

    def _decimal_mark(self, cells: list[tuple[int, str]]) -> str:
        """By the first number that only one mark can read."""
        wanted = dict.fromkeys(cell for _, cell in cells if "," in cell or "." in cell)
        if self.separator == "," and not any("," in cell for cell in wanted):
            return "."
        every = itertools.chain(wanted, (cell for row in self.rows for cell in row.cells))
        told = next((marks for marks in map(marks, every) if len(marks) == 1), None)
        mark = told or "."
        grouped = [cell for cell in wanted if is_grouped(cell, mark)]
        is_usual = self.separator == "," and told == "."
        if grouped and all(map(is_ambiguous, grouped)) and not is_usual:
            raise self.error(
                next(line for line, cell in cells if cell == grouped[0]),
                f"the {'comma' if mark == '.' else 'point'} in {grouped[0]} may mark decimals or "
                "thousands. Save the file without grouping, or give a track's mark with --decimal",
            )
        return mark


def _folded(name: str) -> str:
    return name.casefold().replace(" ", "_")


def _not_a_number(cell: str, mark: str) -> str:
    if other := marks(cell):
        return f"{cell[:40]} has {other!r}, but the decimal mark is {mark!r}"
    return f"{cell[:40]!r} is not a number" if cell else "a cell is empty"


def read_lines(path: Path) -> list[str]:
    """A file's lines, with plain spaces and minus signs. The last is empty after a line end."""
    content = text.read(path, text.LARGEST_TABLE).rstrip("\x1a")
    if "\0" in content[:20]:
        raise StorageError(f"{path} is not text. Save it as CSV.")
    plain = {"\r\n": "\n", "\r": "\n", "\u2212": "-", "\xa0": " ", "\u202f": " "}
    for old, new in plain.items():
        content = content.replace(old, new)
    return content.split("\n")


def is_content(line: str) -> bool:
    """Whether a line is neither blank nor a comment."""
    return bool(line.strip()) and not _COMMENT.match(line)


def has_number(cells: Iterable[str]) -> bool:
    """Whether these are data. A row with a slip in it must not pass for a title."""
    return any(marks(cell) or _FAULT.match(cell) for cell in cells)


def parse(
    path: Path,
    lines: list[str],
    is_expected: Callable[[str], object],
    *,
    separator: str | None = None,
    decimal: str | None = None,
) -> Table:
    """Find the separator, the header and the first row of data.

    `is_expected` knows some of the names that a header may hold, in lower case.
    """
    top = next((index for index, line in enumerate(lines) if is_content(line)), 0)
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[top], re.IGNORECASE):  # for Excel
        separator, lines = separator or declared[1], [*lines[:top], "", *lines[top + 1 :]]
    separator = separator or _separator(path, lines, decimal)
    above: list[Row] = []
    rows = _rows(path, lines, 0, separator, strict=False)
    for row in rows:
        above.append(row)
        if has_number(row.cells):
            break
    head = [*above, *itertools.islice(rows, _SAMPLE)]

    def is_header(cells: Sequence[str]) -> bool:
        return sum(bool(cell and is_expected(cell.casefold())) for cell in cells) > 1

    untitled = itertools.takewhile(lambda row: not _is_all_numbers(row.cells), head)
    header = next((row for row in untitled if is_header(row.cells)), None)
    below = head[head.index(header) + 1 :] if header else head
    data = list(itertools.dropwhile(lambda row: not has_number(row.cells), below))
    if header is None and data:
        data = _past_titles(data)
        header = _header(head[: head.index(data[0])], data)
    start = data[0].line - 1 if data else len(lines)
    names = header.cells if header else []
    if not names and start and lines[start - 1].startswith("#"):  # as numpy.savetxt writes them
        commented = _split(lines[start - 1][1:], separator)
        names = commented if data and is_header(commented) and _fits(commented, data) else []
    elif names and data and len(data[0].cells) == len(names) + 1 and data[0].cells[-1]:
        names = ["", *names] if re.match(r'"1".[^"]', lines[start]) else names  # R's row names
    return Table(path, lines, start, names, separator, decimal)


def _rows(
    path: Path, lines: list[str], start: int, separator: str, *, strict: bool = True
) -> Iterator[Row]:
    kept = (line if is_content(line) else "" for line in itertools.islice(lines, start, None))
    # With their line ends, since a cell in quotes may span lines.
    ended = (f"{line.strip() if separator == ' ' else line}\n" for line in kept)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=strict)
    line = start + 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(line, stripped)
            line = start + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise StorageError(f"{path}, line {line}: {error}.") from None


def _split(line: str, separator: str) -> list[str]:
    """Roughly, without minding quotes."""
    return [cell.strip(' "') for cell in line.split(None if separator == " " else separator)]


def _separator(path: Path, lines: list[str], decimal: str | None) -> str:
    """The one that leaves the most numbers in the last lines, which are data."""
    last = itertools.islice(filter(is_content, reversed(lines)), _SAMPLE)
    sample = [re.sub(r'"[^"]*"', "0", line).strip() for line in last]
    sample = [line for line in sample if has_number(re.split(r"[\t;|, ]+", line))] or sample
    if all(re.fullmatch(r"\s*[\d,eE+-]*\d( +[\d,eE+-]*\d)+\s*", line) for line in sample):
        return " "
    present = [each for each in "\t;|, " if each != decimal and each in "".join(sample)]

    def count(separator: str) -> int:
        return sum(has_number([cell]) for line in sample for cell in _split(line, separator))

    separator = max([each for each in present if each != " "] or present or [";"], key=count)
    if separator != "," or decimal is not None:
        return separator
    return _separator_of_pairs(path, lines)


def _separator_of_pairs(path: Path, lines: list[str]) -> str:
    """Are rows such as 12,40 two columns of whole numbers, or one with decimal commas?"""
    above, data = "", list[tuple[int, str]]()
    for number, line in enumerate(map(str.strip, lines), 1):
        if is_content(line) and has_number(_split(line, ",")):
            if not re.fullmatch(r"[-+]?\d+(,\d+)?", line):
                return ","
            data.append((number, line))
        elif is_content(line) and not data:
            above = line
    if not data or "," in above:
        return ","
    if above and " " not in above:  # one column's name
        return ";"
    advice = 'Say which with --separator "," or --decimal ",".'
    for number, line in data:
        if "," not in line or re.search(r",0\d|^-0,", line):
            problem = "looks like one column with decimal commas, but could be two"
            raise StorageError(f"{path}, line {number}: this file {problem}. {advice}")
    warnings.warn(
        f"{path}, line {data[0][0]}: {data[0][1]} is read as two columns, not as one number with "
        f"a decimal comma. {advice}",
        stacklevel=7,
    )
    return ","


def _is_all_numbers(cells: Sequence[str]) -> bool:
    return all(marks(cell) for cell in cells if cell)


def _past_titles(rows: list[Row]) -> list[Row]:
    """A title may hold a number, as in `Run,2`. It shows itself by the header below it."""
    for index, (row, below) in enumerate(itertools.pairwise(rows[:11])):
        if _is_all_numbers(row.cells):
            break
        if not has_number(row.cells) and has_number(below.cells):
            return rows[index + 1 :]
    return rows


def _fits(names: list[str], data: list[Row]) -> bool:
    """Whether there is a name for each column, whatever trailing separators either side has."""

    def filled(cells: list[str]) -> int:
        return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)

    widest = max(len(row.cells) for row in data)
    return filled(data[0].cells) <= len(names) and filled(names) <= widest


def _header(above: list[Row], data: list[Row]) -> Row | None:
    """The row above the data; or the one above that, if units come between."""
    if not above or not _fits(above[-1].cells, data):
        return None
    if len(above) > 1 and _fits(above[-2].cells, data):
        names, units = ([cell for cell in row.cells if cell] for row in above[-2:])
        repeats = len(set(units)) < len(units) <= len(set(names))
        if repeats or (len(units) <= len(names) and all(map(_UNIT.fullmatch, units))):
            return above[-2]
    return above[-1]
