"""Running means and variances."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rollwright.maths.trees import where

SMALLEST = 1e-8
"""Added to a variance before dividing by its root."""


class Moments(NamedTuple):
    """The mean and variance of the samples `seen`, which is their count."""

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    seen: Float[Array, ""]

    @property
    def deviation(self) -> Float[Array, "*shape"]:
        """The standard deviation, kept away from zero."""
        return jnp.sqrt(self.variance + SMALLEST)

    def including(self, samples: Array, rounding: "Moments") -> tuple["Moments", "Moments"]:
        """Merge in a batch with any leading axes (Chan, Golub and LeVeque 1979).

        `rounding` starts as zeros, and carries what float32 has dropped from each sum (Kahan
        1965). After 2²⁴ samples, that is the whole of one more.
        """
        samples = samples.reshape(-1, *self.mean.shape).astype(self.mean.dtype)
        near_zero = samples - samples[0]  # a long sum of large numbers would lose their spread
        count, mean, variance = len(samples), samples[0] + near_zero.mean(0), near_zero.var(0)
        share, shift = count / (self.seen + count), mean - self.mean
        spread = (1 - share) * shift**2 + variance - self.variance
        changes: Any = share * shift, share * spread, count
        owed = [change + dropped for change, dropped in zip(changes, rounding, strict=True)]
        merged = Moments(*map(jnp.add, self, owed))
        rounding = Moments(*(owed[i] - (merged[i] - self[i]) for i in range(3)))
        merged = merged._replace(variance=jnp.maximum(merged.variance, 0.0))
        # The first batch stands alone: beside the initial variance, a tiny one would round off.
        alone = Moments(mean, variance, merged.seen), Moments(*map(jnp.zeros_like, self))
        return where(self.seen > 0, (merged, rounding), alone)
