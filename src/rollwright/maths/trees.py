"""Choosing between, blending, filling and placing whole pytrees of arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Int

Tree = TypeVar("Tree")


class Untrained(eqx.Module):
    """A base for modules whose arrays gradients do not train, such as running statistics.

    An `Optimizer` gives them no step, weight decay or moments. Like any part of the networks they
    are saved, and `polyak` averages them.
    """


def where(condition: ArrayLike, this: Any, otherwise: Any) -> Any:
    """One pytree or the other."""
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), this, otherwise)


def where_rows(chosen: Bool[Array, "*rows"], these: Any, others: Any) -> Any:
    """Each row from one pytree or the other."""

    def either(this: Array, other: Array) -> Array:
        spread = chosen.reshape(*chosen.shape, *[1] * (other.ndim - chosen.ndim))
        return jnp.where(spread, this, other)

    return jax.tree.map(either, these, others)


def typed_like(model: Tree, tree: Any) -> Tree:
    """The arrays of `tree` with the precision of `model`'s, as whatever a loop carries must be.

    With `jax_enable_x64`, a sum of flags or a plain `jnp.ones` widens all that it touches. A float
    never becomes an integer.
    """

    def cast(old: Array, new: Array) -> Array:
        differs = old.dtype != new.dtype and old.dtype.kind == new.dtype.kind
        return new.astype(old.dtype) if differs else new

    return jax.tree.map(cast, model, tree)


def when(condition: Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)` if the condition holds, at no cost if it does not."""
    arrays, rest = eqx.partition(tree, eqx.is_array)

    def changed(arrays: Any) -> Any:
        return typed_like(arrays, eqx.filter(change(eqx.combine(arrays, rest)), eqx.is_array))

    return eqx.combine(jax.lax.cond(condition, changed, lambda same: same, arrays), rest)


def polyak(target: Tree, online: Any, tau: ArrayLike) -> Tree:
    """Move `target` a share `tau` of the way to `online`; exactly to it, if that is 1."""
    return jax.tree.map(
        lambda old, new: (1 - tau) * old + tau * new if eqx.is_inexact_array(old) else old,
        target,
        online,
    )


def zeros(shapes: Any, *leading: int) -> Any:
    """Arrays of these shapes and types, with more axes in front."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def written(rows: Any, index: Int[Array, ""], row: Any) -> Any:
    """A pytree of tables with one row replaced."""
    return jax.tree.map(
        lambda table, new: jax.lax.dynamic_update_index_in_dim(
            table, new, index, 0, allow_negative_indices=False
        ),
        rows,
        row,
    )


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Whether no array of a pytree holds NaN or infinity."""
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()


# These only place arrays. XLA adds the communication, so the mathematics is that of one device.

DEVICES = "devices"
"""The name of the mesh's one axis."""


def sharded(rows: Tree) -> Tree:
    """Each device has its share of the first axis."""
    return _placed(rows, PartitionSpec(DEVICES))


def replicated(rows: Tree) -> Tree:
    """Each device has all of it."""
    return _placed(rows, PartitionSpec())


def _placed(rows: Tree, spec: PartitionSpec) -> Tree:
    if DEVICES not in jax.sharding.get_abstract_mesh().axis_names:
        return rows
    return jax.lax.with_sharding_constraint(rows, spec)
