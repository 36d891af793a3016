"""A checkpoint's manifest as JSON, and checks for the values that are read from one."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from rollwright.errors import StorageError

_DEEPEST = 100
_MOST = 2**63 - 1

Count = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]


def plain(value: Any, depth: int = 0) -> Any:
    """A copy with only JSON's types."""
    if depth > _DEEPEST:
        raise StorageError(f"Data that is nested more than {_DEEPEST} deep cannot be saved.")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}  # JSON has no such numbers
    if isinstance(value, Mapping):
        return {_key(name): plain(item, depth + 1) for name, item in list(value.items())}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise StorageError(
        f"A {type(value).__name__} cannot be saved. The state of a callback or a sink must be "
        "numbers, strings, lists and dictionaries."
    )


def _key(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    if name == "$float" or not (name is None or isinstance(name, str | int | float)):
        raise StorageError(f"A dictionary with the key {name!r:.60} cannot be saved.")
    return name


def parse(text: bytes) -> Any:
    """Undo `plain`, from JSON's text."""
    return _from_json(json.loads(text), 0)


def _from_json(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, list):
        return [_from_json(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$float"}:
        return float(value["$float"])
    return {name: _from_json(item, depth + 1) for name, item in value.items()}


def fields(record: msgspec.Struct) -> dict[str, Any]:
    """A record as a dictionary under its stored names, whose other values are left for `plain`."""
    values = msgspec.structs.astuple(record)
    return {
        field.encode_name: fields(value) if isinstance(value, msgspec.Struct) else value
        for field, value in zip(msgspec.structs.fields(record), values, strict=True)
    }


def typed(value: Any, annotation: Any, name: str) -> Any:
    """The value as the type that it should have, which may be a `msgspec.Struct` or a dataclass."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        if lacking := re.match(r"Object missing required field `(.*?)`", str(error)):
            raise KeyError(lacking[1]) from None
        raise ValueError(f"its {name} cannot be {value!r:.60} ({error})") from None


def count(value: Any, name: str, least: int = 0, most: float = _MOST) -> int:
    """The value, if it is a whole number in this range."""
    if not (type(value) is int and least <= value <= most):
        raise ValueError(f"its {name} is {value!r:.60}, not a count from {least:,} to {most:,}")
    return value
