"""Pytrees as flat dictionaries of named NumPy arrays, and back."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from rollwright.errors import StorageError, unknown
from rollwright.storage.checkpoint import Arrays

Tree = TypeVar("Tree")


def _is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any) -> dict[str, Any]:
    """Each leaf under its dotted path, in order."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in named:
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
    for name in sorted(arrays.keys() - leaves.keys()):
        raise StorageError(unknown("array", name, leaves))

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
