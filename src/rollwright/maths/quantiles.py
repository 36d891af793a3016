"""Quantile regression (Dabney et al. 2018)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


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
    count = quantiles.shape[-1]
    levels = ((np.arange(count) + 0.5) / count).astype(np.float32)
    errors = targets[..., :, None] - quantiles[..., None, :]
    weights, clipped = jnp.where(errors < 0, 1 - levels, levels), jnp.clip(errors, -1, 1)
    return (weights * clipped * (errors - clipped / 2)).mean(-2), -(weights * clipped).mean(-2)


def lowest(values: Float[Array, "*batch n"], count: int) -> Float[Array, "*batch count"]:
    """The `count` lowest along the last axis, in rising order."""
    return -jax.lax.top_k(-values, count)[0]
