"""TRGPPO's clip ranges: the extreme ratios of an action within a KL ball (Wang et al. 2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Bounds = tuple[Array, Array]


def categorical_bounds(probability: Float[Array, "*batch"], kl_range: ArrayLike) -> Bounds:
    """The roots l < 1 < u of (1−p) ln((1−p)/(1−px)) − p ln x = δ, for p kept in [.01, .99]."""
    p = jnp.clip(probability, 0.01, 0.99)

    def inside(log_ratio: Array) -> Array:
        others = -(1 - p) * jnp.log1p(-p * jnp.expm1(log_ratio) / (1 - p))
        return others - p * log_ratio < kl_range

    # The KL is at least −p(1 + ln x), and is infinite at x = 1/p.
    low, high = jnp.exp(_edge(inside, jnp.stack([-1 - kl_range / p, -jnp.log(p)])))
    return low, high


def gaussian_bounds(score: Float[Array, "*batch size"], kl_range: ArrayLike) -> Bounds:
    """Bounds for an action with these standard scores, each taken at their root mean square z.

    The best new Gaussian has mean m and variance v = (z−m)(1 + m(z−m))/z, with
    v + m² − 1 − ln v = 2δ/d. Solving for s = m/z removes the singularity at z = 0.
    """
    size = score.shape[-1]
    z_squared = jnp.minimum((score**2).mean(-1), 5.0**2)
    budget = 2 * jnp.asarray(kl_range) / size

    def excess_variance(s: Array) -> Array:  # v − 1
        return s * (z_squared * (1 - s) ** 2 - 1)

    def inside(s: Array) -> Array:
        excess = excess_variance(s)
        return excess - jnp.log1p(excess) + z_squared * s**2 < budget

    ones = jnp.ones_like(z_squared)
    s = _edge(inside, jnp.stack([-(4 * jnp.sqrt(budget) + 2 * budget) * ones, ones]))
    excess = excess_variance(s)
    log_ratio = z_squared * (1 - (1 - s) ** 2 / (1 + excess)) - jnp.log1p(excess)
    low, high = jnp.exp(0.5 * size * log_ratio)
    return low, high


def gaussian_kl_range(clip_range: ArrayLike, size: int) -> Float[Array, ""]:
    """The δ that gives the mean action an upper bound of 1 + ε."""
    log_variance = -2 / size * jnp.log1p(clip_range)
    return size / 2 * (jnp.expm1(log_variance) - log_variance)


def _edge(inside: Callable[[Array], Array], outside: Array) -> Array:
    """Bisect from 0, which is inside, towards `outside`. NaN counts as outside."""

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, stride = state
        return jnp.where(inside(point + stride), point + stride, point), stride / 2

    return jax.lax.fori_loop(0, 24, halve, (jnp.zeros_like(outside), outside / 2))[0]
