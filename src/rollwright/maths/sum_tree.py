"""Sampling in proportion to priorities, in time logarithmic in their number.

Each node has 32 children, so a million leaves take four levels. A parent is always summed
afresh from its children, so rounding errors never accumulate.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_FAN = 32
_BEFORE = np.triu(np.ones((_FAN, _FAN), np.float32), 1)  # x @ this sums the entries before each

Tree = tuple[Float[Array, "nodes 32"], ...]
"""The levels, from the leaves up to a single row."""


def empty(leaves: int) -> Tree:
    """A tree whose priorities are all zero."""
    rows = -(-leaves // _FAN)
    return (jnp.zeros((rows, _FAN), jnp.float32), *(empty(rows) if rows > 1 else ()))


def total(tree: Tree) -> Float[Array, ""]:
    """The sum of all priorities."""
    return tree[-1].sum()


def assigned(tree: Tree, index: Int[Array, " n"], priority: Float[Array, " n"]) -> Tree:
    """The tree with these leaves set. Negative indices are skipped."""
    levels, skipped = [], index < 0
    for level in tree:
        index, column = index // _FAN, index % _FAN
        rows = jnp.where(skipped, len(level), index)
        levels.append(level.at[rows, column].set(priority, mode="drop"))
        priority = levels[-1][index].sum(-1)
    return tuple(levels)


def find(tree: Tree, mass: Float[Array, " n"]) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The leaves at these points of the cumulative priority, and their priorities.

    Whatever the rounding, a leaf of zero priority is never found.
    """
    index, columns = jnp.zeros(len(mass), jnp.int32), np.arange(_FAN, dtype=np.int32)
    for level in reversed(tree):
        children = level[index]
        starts = jnp.matmul(children, _BEFORE, precision="highest")
        column = jnp.where((starts <= mass[:, None]) & (children > 0), columns, 0).max(-1)
        chosen = columns == column[:, None]
        mass = mass - jnp.where(chosen, starts, 0.0).sum(-1)
        index = index * _FAN + column
    return index, jnp.where(chosen, children, 0.0).sum(-1)
