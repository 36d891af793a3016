"""Quantile regression (Dabney et al. 2018)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_FEW = 10  # values to drop; up to this many, finding each is quicker than sorting


@jax.custom_jvp
def quantile_huber(
    quantiles: Float[Array, "*batch n"], targets: Float[Array, "*#batch m"]
) -> Float[Array, "*batch n"]:
    """For each quantile θᵢ at the level τᵢ = (i − ½)/n, the mean of ρ(yⱼ − θᵢ) over the targets.

    ρ(u) is Huber's loss, times τᵢ above zero and 1 − τᵢ below. The targets get no gradient.
    """
    return _losses_and_slopes(quantiles, targets)[0]


@quantile_huber.defjvp
def _with_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """One pass gives both, and keeps none of the n × m pairs."""
    losses, slopes = _losses_and_slopes(*primals)
    return losses, slopes * tangents[0]


def _losses_and_slopes(quantiles: Array, targets: Array) -> tuple[Array, Array]:
    # The quantiles' axis goes first, so that a CPU's vectors run along the batch.
    count, own = quantiles.shape[-1], jnp.moveaxis(quantiles, -1, 0)
    levels = ((np.arange(count, dtype=np.float32) + 0.5) / count).reshape(-1, *[1] * (own.ndim - 1))

    def terms(target: Array) -> tuple[Array, Array]:
        errors = target - own
        clipped = jnp.clip(errors, -1, 1)
        pull = jnp.where(errors < 0, 1 - levels, levels) * clipped
        return pull * (errors - clipped / 2), -pull

    def in_turn(targets: Array) -> Any:
        def added(sums: Any, target: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, terms(target)), None

        return jax.lax.scan(added, terms(targets[0]), targets[1:])[0]

    def at_once(targets: Array) -> Any:
        return jax.tree.map(lambda each: each.sum(0), jax.vmap(terms)(targets))

    sums = jax.lax.platform_dependent(jnp.moveaxis(targets, -1, 0), cpu=in_turn, default=at_once)
    losses, slopes = (jnp.moveaxis(each, 0, -1) / targets.shape[-1] for each in sums)
    return losses, slopes


def lowest(values: Float[Array, "*batch n"], count: int) -> Float[Array, "*batch count"]:
    """The `count` lowest along the last axis, in no particular order."""
    if values.shape[-1] - count > _FEW:
        return -jax.lax.top_k(-values, count)[0]
    rows = jnp.moveaxis(values, -1, 0)
    while len(rows) > count:  # the last row takes the place of the highest
        places = np.arange(len(rows) - 1).reshape(-1, *[1] * (rows.ndim - 1))
        rows = jnp.where(places == rows.argmax(0), rows[-1], rows[:-1])
    return jnp.moveaxis(rows, 0, -1)
