"""Observations that need more than float32, in compiled code that has nothing more.

Near 1.7e9, neighbouring float32 numbers lie 128 apart. So a float64 observation enters as two
float32 arrays: its rounded value, and the low bits that the rounding dropped. The normaliser adds
those back once it has subtracted the mean. A transition carries them in its extras.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollwright.maths.layout import Layout, Leaf
from rollwright.transition import Transition

_PREFIX = "low_bits."
_FIELDS = ("observation", "next_observation")
_FAR = 2**16  # deviations from zero, beyond which float32 has at most 256 values in a deviation


class Split(NamedTuple):
    """An array as the sum of two."""

    rounded: Any
    low_bits: Any


def narrowing(layout: Layout, *, keep_low_bits: bool) -> Callable[[Any], Any]:
    """A function from an observation on the host to one for compiled code."""
    if not layout.is_wide:
        return lambda observation: observation
    return functools.partial(layout.map, _split if keep_low_bits else _rounded)


def _rounded(leaf: Leaf, array: Any) -> Any:
    return array.astype(np.float32) if leaf.is_wide else array


def _split(leaf: Leaf, array: Any) -> Any:
    rounded = _rounded(leaf, array)
    return Split(rounded, _rounded(leaf, array - rounded)) if leaf.is_wide else array


def narrowed(layout: Layout, rows: Transition, *, keep_low_bits: bool) -> Transition:
    """The host's rows, for compiled code."""
    if not layout.is_wide:
        return rows
    narrow = narrowing(layout, keep_low_bits=keep_low_bits)
    fields: dict[str, Any] = {"extras": dict(rows.extras)}
    for field in _FIELDS:
        arrays = layout.split(narrow(getattr(rows, field)))
        for index, array in enumerate(arrays):
            if isinstance(array, Split):
                arrays[index], fields["extras"][f"{_PREFIX}{field}.{index}"] = array
        fields[field] = layout.join(arrays)
    return rows._replace(**fields)


def with_low_bits(layout: Layout, rows: Transition, combine: Callable[..., Any]) -> Transition:
    """The rows with any low bits moved from their extras into their observations."""
    fields: dict[str, Any] = {"extras": without_low_bits(rows.extras)}
    for field in _FIELDS:
        arrays = layout.split(getattr(rows, field))
        for index, array in enumerate(arrays):
            if (low_bits := rows.extras.get(f"{_PREFIX}{field}.{index}")) is not None:
                arrays[index] = combine(array, low_bits)
        fields[field] = layout.join(arrays)
    return rows._replace(**fields)


def widened(layout: Layout, rows: Transition) -> Transition:
    """Undo `narrowed`."""
    return with_low_bits(layout, rows, functools.partial(np.add, dtype=np.float64))


def is_low_bits(name: str) -> bool:
    """Whether this extra holds low bits. Rows may lack those, which are then zero."""
    return name.startswith(_PREFIX)


def without_low_bits(extras: Mapping[str, Any]) -> dict[str, Any]:
    """The other extras."""
    return {name: array for name, array in extras.items() if not is_low_bits(name)}


def needs_low_bits(mean: Any, deviation: Any) -> bool:
    """Whether some element varies, but by too little for float32 at its size."""
    return bool(((deviation > 0) & (np.abs(mean) > _FAR * deviation)).any())
