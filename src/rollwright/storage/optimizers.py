"""Optimisers' states in a form that does not depend on how they are laid out in memory.

Optax keeps a tuple with an entry for each link of a chain, and a moment is either one vector or
a tree like the networks, whichever is faster. In a file there are no links, and always a vector.
"""

from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")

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
