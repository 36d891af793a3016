"""Pytrees and optimisers' states as flat dictionaries of named NumPy arrays, and back.

Optax keeps a tuple with an entry for each link of a chain, and a moment is either one vector or
a tree like the networks, whichever is faster. In a file there are no links, and always a vector.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from rollwright.errors import StorageError, unknown
from rollwright.storage import names
from rollwright.storage.checkpoint import Arrays

Tree = TypeVar("Tree")


def _is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _name(tree: Any, path: Any) -> str:
    words, node = [], tree
    for key in path:
        if isinstance(key, GetAttrKey):
            words.append(names.stored(node.__class__, key.name))
            node = getattr(node, key.name, None)
        else:
            words.append(jax.tree_util.keystr((key,), simple=True))
            is_plain = isinstance(node, dict | list | tuple) and isinstance(
                key, DictKey | SequenceKey
            )
            node = node[key.key if isinstance(key, DictKey) else key.idx] if is_plain else None
    return ".".join(words)


def by_name(tree: Any) -> dict[str, Any]:
    """Each leaf under its dotted path of stored names, in order."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(tree, path)) in named:
            raise StorageError(f"Two arrays would both be called {name!r}. Rename a key of one.")
        named[name] = leaf
    return named


def to_named(tree: Any) -> Arrays:
    """A copy of each array, under its dotted path."""
    return {
        name: np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for name, leaf in by_name(tree).items()
    }


def from_named(template: Tree, arrays: Mapping[str, Any]) -> Tree:
    """A tree like `template` that holds `arrays`, whose names and shapes must match it.

    `low_bits` only refine another array, so those that are not given are zero.
    """
    leaves = by_name(template)
    if strangers := arrays.keys() - leaves.keys():
        raise StorageError(unknown("array", min(strangers), leaves))

    def fill(name: str, leaf: Any) -> Any:
        like = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        if name not in arrays and "low_bits" in name.split("."):
            return np.zeros(like.shape, like.dtype)
        if name not in arrays:
            raise StorageError(f"The array {name!r} is missing.")
        if (given := np.asarray(arrays[name])).shape != like.shape:
            raise StorageError(
                f"The array {name!r} has shape {given.shape}, but needs {like.shape}."
            )
        if not (given.dtype == like.dtype or np.can_cast(given.dtype, like.dtype, "same_kind")):
            raise StorageError(f"The array {name!r} holds {given.dtype}, but needs {like.dtype}.")
        array: Any = np.array(given, like.dtype)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.unflatten(jax.tree.structure(template), map(fill, leaves, leaves.values()))


# Optimisers

_FIELDS = {"count", "mu", "nu", "trace"}  # of Adam, RMSprop and momentum


def _is_chain(node: Any) -> bool:
    """Whether this is the state of an optimiser that we know. Others are stored as they are."""
    if type(node) is not tuple or not all(hasattr(link, "_fields") for link in node):
        return False
    fields = [field for link in node for field in link._fields]
    return bool(fields) and len(_FIELDS.intersection(fields)) == len(fields)


def portable(state: Any) -> Any:
    """A learner's state, with `{count, mu, nu, trace}` in place of each optimiser's."""

    def merged(node: Any) -> Any:
        if not _is_chain(node):
            return node
        fields = {name: value for link in node for name, value in link._asdict().items()}
        return {name: each if name == "count" else _vector(each) for name, each in fields.items()}

    return jax.tree.map(merged, state, is_leaf=_is_chain)


def _vector(tree: Any) -> Any:
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    if len({leaf.dtype for leaf in leaves}) > 1:  # NumPy cannot join bfloat16 and float16
        leaves = [leaf.astype(np.promote_types(leaf.dtype, np.float32)) for leaf in leaves]
    return np.concatenate(leaves) if leaves else None


def laid_out_as(template: Tree, state: Any) -> Tree:
    """Undo `portable`."""

    def spread(node: Any, held: Any) -> Any:
        if not _is_chain(node):
            return held
        return tuple(
            link._make(_split(like, held[name]) for name, like in link._asdict().items())
            for link in node
        )

    return jax.tree.map(spread, template, state, is_leaf=_is_chain)


def _split(like: Any, vector: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(np.ravel(vector), np.cumsum([leaf.size for leaf in leaves], dtype=int))
    pairs = zip(leaves, pieces, strict=False)
    return jax.tree.unflatten(
        structure, [piece.reshape(leaf.shape).astype(leaf.dtype) for leaf, piece in pairs]
    )


# Arrays too large to copy, as a stream of pieces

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
            if (stored := piece.reshape(-1).view(np.uint8)).max(initial=0):
                kept = math.ceil(len(stored.tobytes().rstrip(b"\0")) / piece[:1].nbytes)
                yield {name: piece[:kept], _START: np.array(start)}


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
