"""Columns of numbers from a CSV log, which its run may still be writing."""

import contextlib
import csv
import math
from pathlib import Path

import numpy as np

from rollwright.errors import StorageError, unknown
from rollwright.settings.schedules import Floats
from rollwright.storage import text

_LARGEST = 1e100  # sums of more could overflow, and no axis can show them


class Log:
    """A header and rows, below any lines that start with `#`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():  # reading a pipe would wait for ever
            raise StorageError(f"{path} is not an ordinary file.")
        content = text.read(path, text.LARGEST_TABLE)
        lines = content.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        tops = (index for index, line in enumerate(lines) if line.strip(' ,"')[:1] not in "#")
        top = next(tops, len(lines) - 1)
        self.path, self.comments = path, [line for line in lines[:top] if line.strip()]
        try:
            self.names = [name.strip() for name in next(csv.reader([lines[top]]))]
        except csv.Error as error:
            raise StorageError(f"{path}, line {top + 1}: {error}.") from None
        self._first_line, self._lines = top + 2, lines[top + 1 :]
        if self._lines and self._lines[-1].count(",") < len(self.names) - 1:
            self._lines.pop()  # nothing, after the last newline; or half a row

    def columns(self, *names: str) -> Floats:
        """One row for each name, with NaN for a blank and for what is infinite or as good as."""
        if not any(self._lines):
            return np.empty((len(names), 0))
        for name in (name for name in names if name not in self.names):
            if len(self.names) == 1:
                raise StorageError(f"{self.path} must start with column names, between commas.")
            raise StorageError(f"{self.path}: {unknown('column', name, self.names)}")
        numbers = self._numbers([self.names.index(name) for name in names])
        return np.where(abs(numbers) < _LARGEST, numbers, np.nan)

    def _numbers(self, wanted: list[int]) -> Floats:
        if "".join(self._lines).count(",") == len(self._lines) * (len(self.names) - 1):
            with contextlib.suppress(ValueError):  # far quicker, where no cell is blank
                return np.loadtxt(
                    self._lines, delimiter=",", usecols=wanted, ndmin=2, comments=None
                ).T
        return self._cell_by_cell(wanted)

    def _cell_by_cell(self, wanted: list[int]) -> Floats:
        rows, numbers = csv.reader(self._lines), []
        try:
            for row in (row for row in rows if "".join(row).strip()):
                if len(row) <= max(wanted) or any(row[len(self.names) :]):
                    raise ValueError(f"it has {len(row)} cells, for {len(self.names)} columns")
                numbers.append([float(row[index].strip() or math.nan) for index in wanted])
        except (ValueError, csv.Error) as error:
            line = self._first_line + rows.line_num - 1
            raise StorageError(f"{self.path}, line {line}: {error!s:.100}.") from None
        return np.reshape(numbers, (-1, len(wanted))).T
