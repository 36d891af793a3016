"""Settings as plain data, for JSON and YAML, and back."""

import dataclasses
import enum
import types
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollwright.settings.declaration import Missing, Settings
from rollwright.settings.schedules import Floats, Linear, Table

_DATA = {bool, int, float, str, tuple, types.NoneType}
_MARKS = ("$table", "$code", "$float")


def to_plain(value: Any, tables: dict[str, Floats]) -> Any:
    """Describe `value`. Tabulated schedules go into `tables`; code is only named."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Linear):
        return to_plain(dataclasses.asdict(value), tables)
    if isinstance(value, Table):
        name = str(len(tables))
        tables[name] = np.stack([value.points, value.values])
        return {"$table": name}
    if isinstance(value, Settings) and value.describe() is not None:
        return to_plain(value.describe(), tables)
    if isinstance(value, Mapping) and all(isinstance(n, str) and n not in _MARKS for n in value):
        return {name: to_plain(item, tables) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, tables) for item in value]
    if isinstance(value, Missing):
        return {"$code": value.name}
    return {"$code": _name_of(value)}


def _name_of(value: Any) -> str:
    """With enough of an array or an enumeration's member to tell it from another."""
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if hasattr(type(value), "__dlpack__"):
        return f"{kind} #{zlib.crc32(repr(value.tolist()).encode()):08x}"
    return getattr(value, "__name__", kind)


def from_plain(value: Any, tables: Mapping[str, Floats]) -> Any:
    """Undo `to_plain`, with a `Missing` wherever it named code."""
    if isinstance(value, list):
        return [from_plain(item, tables) for item in value]
    if not isinstance(value, dict):
        return value
    if "$table" in value:
        return _table(tables[value["$table"]])
    if "$code" in value:
        return Missing(str(value["$code"]))
    return {name: from_plain(item, tables) for name, item in value.items()}


def _table(rows: Floats) -> Table:
    points, values = rows.astype(np.float64, casting="same_kind")
    if not (points.ndim == 1 and points.size and np.isfinite(rows).all()):
        raise ValueError("a schedule is not a table of numbers")
    if (np.diff(points) <= 0).any():
        raise ValueError("a schedule's points are out of order")
    return Table(points, values)


def refuse_misplaced(settings: Settings) -> None:
    """Refuse a file's `Missing` where no code can go, and its `Table` where only code can.

    The settings' own checks let both pass: one is never checked, and the other is callable.
    """
    for field in dataclasses.fields(settings):
        value, kinds = getattr(settings, field.name), set(_kinds(field.type))
        if isinstance(value, Settings):
            refuse_misplaced(value)
        elif (isinstance(value, Missing) and kinds <= _DATA) or (
            isinstance(value, Table) and Callable in kinds
        ):
            raise ValueError(f"its {field.name} cannot be a function")


def _kinds(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin in (types.UnionType, typing.Union):
        for each in typing.get_args(annotation):
            yield from _kinds(each)
    elif origin is typing.Annotated:
        yield from _kinds(typing.get_args(annotation)[0])
    else:
        yield origin or annotation


def holds_code(value: Any) -> bool:
    """Whether a file could only name some of this."""
    tables: dict[str, Floats] = {}
    return any(missing_code(from_plain(to_plain(value, tables), tables)))


def missing_code(values: Any, path: str = "") -> Iterator[str]:
    """Name every place in nested settings that holds a `Missing`."""
    if isinstance(values, Missing):
        yield f"{path} ({values.name})"
    elif isinstance(values, Settings):
        yield from missing_code(values.values(), path)
    elif isinstance(values, Mapping):
        for name, item in values.items():
            yield from missing_code(item, f"{path}[{name!r}]" if path else name)
    elif isinstance(values, list | tuple):
        for item in values:
            yield from missing_code(item, path)
