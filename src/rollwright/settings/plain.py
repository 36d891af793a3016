"""Settings as plain data, for JSON and YAML, and back."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollwright.settings.declaration import Missing, Settings
from rollwright.settings.schedules import Floats, Linear, Table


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
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: to_plain(item, tables) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, tables) for item in value]
    if isinstance(value, Missing):
        return {"$code": value.name}
    return {"$code": getattr(value, "__name__", type(value).__name__)}


def from_plain(value: Any, tables: Mapping[str, Floats]) -> Any:
    """Undo `to_plain`, with a `Missing` wherever it named code."""
    if isinstance(value, list):
        return [from_plain(item, tables) for item in value]
    if not isinstance(value, dict):
        return value
    if "$table" in value:
        return Table(*tables[value["$table"]])
    if "$code" in value:
        return Missing(value["$code"])
    return {name: from_plain(item, tables) for name, item in value.items()}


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
