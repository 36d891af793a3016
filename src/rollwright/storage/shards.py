"""Arrays too large to copy, as a stream of pieces."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.storage.checkpoint import Arrays
from rollwright.storage.trees import by_name

Tree = TypeVar("Tree")

_SHARD_BYTES = 2**22
_START = "$start"


def _rows_in_a_shard(array: Any) -> int | None:
    """None if the array is small enough to travel whole."""
    row = math.prod(array.shape[1:]) * array.dtype.itemsize
    if not array.shape or row * array.shape[0] <= _SHARD_BYTES:
        return None
    return max(_SHARD_BYTES // row, 1)


def to_shards(tree: Any, used: Mapping[str, int] | None = None) -> Iterator[Arrays]:
    """Runs of rows of each array, with the row that they start at.

    Zeros are left out, and so are the rows after those that an array is said to have `used`.
    """
    for name, array in by_name(tree).items():
        rows = _rows_in_a_shard(array)
        length = (used or {}).get(name, len(array) if array.ndim else 1)
        for start in range(0, length, rows or length or 1):
            if rows is None:
                piece = np.array(array, ndmin=1)
            else:
                first = min(start, len(array) - rows)
                piece = np.asarray(_slice(array, first, rows))[start - first :]
            piece = piece[: length - start]
            kept = np.flatnonzero(piece.reshape(len(piece), -1).view(np.uint8).max(-1, initial=0))
            if len(kept):
                yield {name: piece[: kept[-1] + 1], _START: np.array(start)}


def from_shards(zeros: Tree, shards: Iterable[Arrays]) -> Tree:
    """Undo `to_shards`, writing into a tree of zeros, which is used up.

    Pieces may be of any length, so the size of a shard is no part of the format.
    """
    arrays = by_name(zeros)
    for shard in shards:
        start = int(shard.pop(_START))
        ((name, piece),) = shard.items()
        array = arrays[name]
        length = len(array) if array.ndim else 1
        fits = piece.shape[1:] == array.shape[1:] and 0 <= start <= length - len(piece)
        if piece.dtype != array.dtype or not fits:
            raise ValueError(f"a piece of {name!r} does not fit")
        rows = _rows_in_a_shard(array)
        if rows is None:
            whole = np.array(array, ndmin=1)
            whole[start : start + len(piece)] = piece
            arrays[name] = jax.device_put(whole.reshape(array.shape), array.device, may_alias=False)
            continue
        for first in range(0, len(piece), rows):
            padded = np.zeros((rows, *piece.shape[1:]), piece.dtype)  # so that it compiles once
            part = piece[first : first + rows]
            padded[: len(part)] = part
            array = arrays[name] = _written(array, padded, start + first, len(part))
            array.block_until_ready()
    return jax.tree.unflatten(jax.tree.structure(zeros), arrays.values())


@functools.partial(jax.jit, static_argnums=2)
def _slice(array: jax.Array, start: int, rows: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, rows)


@functools.partial(jax.jit, donate_argnums=0)
def _written(array: jax.Array, piece: jax.Array, start: int, count: int) -> jax.Array:
    rows = jnp.arange(len(piece))
    return array.at[jnp.where(rows < count, start + rows, len(array))].set(piece, mode="drop")
