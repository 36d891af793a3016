"""A checkpoint's manifest as JSON, and checks for the values that are read from one."""

import collections
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.errors import StorageError

_DEEPEST = 100
_MOST = 2**63 - 1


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


def typed(value: Any, annotation: Any, name: str) -> Any:
    """The value, if it fits a type annotation. An `int` is a count, and will do for a `float`."""
    if not _fits(value, annotation):
        raise ValueError(f"its {name} cannot be {value!r:.60}")
    return value


def typed_fields(values: Mapping[str, Any], record: type) -> dict[str, Any]:
    """The values, if each fits the annotation of that field of a class."""
    annotations = typing.get_type_hints(record)
    return {name: typed(value, annotations.get(name, Any), name) for name, value in values.items()}


def count(value: Any, name: str, least: int = 0, most: float = _MOST) -> int:
    """The value, if it is a whole number in this range."""
    if not (type(value) is int and least <= value <= most):
        raise ValueError(f"its {name} is {value!r:.60}, not a count from {least:,} to {most:,}")
    return value


def _fits(value: Any, annotation: Any) -> bool:
    kind, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in inner)
    if kind is int:
        return type(value) is int and 0 <= value <= _MOST
    if kind is float:
        return isinstance(value, float) or (isinstance(value, int) and abs(value) <= _MOST)
    if kind is dict and inner:
        return isinstance(value, dict) and all(_fits(item, inner[1]) for item in value.values())
    if kind in (list, collections.deque) and inner:
        return isinstance(value, list) and all(_fits(item, inner[0]) for item in value)
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)
