"""Hashable stand-ins, so that equal configurations share one compiled program."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")


class Static(Generic[T]):
    """Holds any value, and equals another whose `contents` (by default the value) are equal."""

    surveyed: Any = None
    """Where a user's code lies within the value, once `compilation.survey` has looked."""

    def __init__(self, value: T, contents: Any = None) -> None:
        self.value = value
        self.contents = value if contents is None else contents  # keeps ids from being reused
        self._fingerprint = _fingerprint(self.contents)
        self._hash = hash(self._fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return self._hash


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple((name, _fingerprint(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_fingerprint, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
