"""Logs as pandas DataFrames, which is how SB3's readers return them."""

import contextlib
import importlib
from collections.abc import Collection
from typing import Any

import numpy as np

from rollwright.errors import MissingExtraError, StorageError
from rollwright.storage.tables import Table

_FLAGS = {"true": True, "false": False}


def import_pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise MissingExtraError(
            "Logs are read into a DataFrame, which needs pandas: run pip install pandas."
        ) from error


def data_frame(table: Table, without: Collection[int | None] = ()) -> Any:
    """Its named columns, except for those at some places."""
    wanted = {name: i for i, name in enumerate(table.names) if name and i not in without}
    if table.rows and not table.names:
        raise StorageError(f"{table.path} must start with the names of its columns.")
    return import_pandas().DataFrame({name: _column(table, i) for name, i in wanted.items()})


def _column(table: Table, index: int) -> Any:
    """Whole numbers, other numbers, flags or text: the first that all of its cells are."""
    cells = table.column(index)
    with contextlib.suppress(StorageError):
        numbers = table.numbers([index], gaps=True)[:, 0] if cells else np.empty(0)
        is_whole = all(cell.lstrip("-").isdigit() and len(cell) < 16 for cell in cells)
        return numbers.astype(int) if is_whole else numbers
    if all(cell.lower() in _FLAGS for cell in cells if cell):
        return [_FLAGS.get(cell.lower(), np.nan) for cell in cells]
    return [cell or np.nan for cell in cells]
