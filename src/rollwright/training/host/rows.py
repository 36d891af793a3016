"""From the rows that a collector gives, one step at a time, to an update's inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from rollwright.envs.values import Array
from rollwright.transition import Transition

T = TypeVar("T")

_ALIGNMENT = 64  # bytes. XLA reads such an array where it lies, and copies any other
_LARGE = 2**12  # bytes in a row
_MOST_SHARED = 2**16  # bytes


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _column(arrays: Sequence[Any]) -> Array:
    first = arrays[0]
    if first.nbytes < _LARGE:
        return np.array(arrays)
    return np.stack(
        arrays, out=_aligned((len(arrays), *first.shape), np.result_type(first, arrays[-1]))
    )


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


class Inbox:
    """Gives small NumPy arrays to compiled code, in JAX's arrays whose memory it shares.

    Making a JAX array of each would cost a tenth of a small update.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._kinds: object = None
        self._cells: list[Array] = []
        self._shown: Any = None

    def __call__(self, tree: T) -> T:
        """The same numbers, which last until the next call."""
        leaves, structure = jax.tree.flatten(tree)
        if (kinds := (structure, [(leaf.shape, leaf.dtype) for leaf in leaves])) != self._kinds:
            self._open(structure, leaves)
            self._kinds = kinds
        if not self._cells:
            return tree
        for cells, leaf in zip(self._cells, leaves, strict=True):
            cells[...] = leaf
        shown: T = self._shown
        return shown

    def _open(self, structure: Any, leaves: list[Array]) -> None:
        self._cells = []
        if self._device.platform != "cpu" or sum(leaf.nbytes for leaf in leaves) > _MOST_SHARED:
            return
        cells = [_aligned(leaf.shape, leaf.dtype) for leaf in leaves]
        arrays = jax.device_put(cells, self._device, may_alias=True)
        addresses = [array.unsafe_buffer_pointer() for array in arrays]
        if addresses == [each.ctypes.data for each in cells]:  # JAX is free to have copied them
            self._cells, self._shown = cells, structure.unflatten(arrays)
