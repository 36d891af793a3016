"""From the rows that a collector gives, one step at a time, to a rollout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollwright.envs.values import Array
from rollwright.transition import Transition

_ALIGNMENT = 64  # bytes. XLA reads such an array where it lies, and copies any other
_LARGE = 2**12  # bytes in a row


def _column(arrays: Sequence[Any]) -> Array:
    first = arrays[0]
    if first.nbytes < _LARGE:
        return np.array(arrays)
    size = first.nbytes * len(arrays)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    column = memory[start : start + size].view(first.dtype).reshape(len(arrays), *first.shape)
    return np.stack(arrays, out=column)


def stacked(items: Sequence[Any], join: Callable[[Sequence[Any]], Array] = _column) -> Any:
    """Rows of NumPy arrays as one rollout, whose every column is made by `join`."""
    # Column by column: jax.tree would walk every row, at a tenth of the cost of collecting it.
    first = items[0]
    if isinstance(first, dict):
        return {name: stacked([item[name] for item in items], join) for name in first}
    if isinstance(first, tuple):
        columns = [stacked(column, join) for column in zip(*items, strict=True)]
        return Transition._make(columns) if isinstance(first, Transition) else tuple(columns)
    return join(items)
