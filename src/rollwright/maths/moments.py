"""Running means and variances."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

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

    def including(self, samples: Array) -> "Moments":
        """Merge in a batch with any leading axes (Chan, Golub and LeVeque 1979)."""
        samples = samples.reshape(-1, *self.mean.shape).astype(self.mean.dtype)
        seen = self.seen + len(samples)
        share = len(samples) / seen
        shift = samples.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * samples.var(0)
        return Moments(self.mean + share * shift, variance, seen)
