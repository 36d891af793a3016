"""Objectives that watch the probability ratio (Schulman et al. 2017; Wang, He and Tan 2019)."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from rollwright.learners.objectives.base import Objective, Sample
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import scheduled


def overshot(sample: Sample) -> Bool[Array, "*batch"]:
    """Whether the ratio has left its range in the direction that the advantage favours."""
    return jnp.where(sample.advantage >= 0, sample.ratio > sample.high, sample.ratio < sample.low)


def slope(default: float) -> float:
    """Declare α, the slope that takes over outside the trust region."""
    return setting(default, scheduled(high=0), "α: negative pushes back, 0 only stops")


class Unclipped(Objective):
    """rA, with no trust region."""

    name = "a2c"

    def __call__(self, sample: Sample) -> Array:
        return sample.gain

    def triggered(self, sample: Sample) -> Array:
        return jnp.zeros_like(sample.ratio, bool)


class Clip(Objective):
    """PPO: min(rA, clip(r)A)."""

    name = "ratio"

    def __call__(self, sample: Sample) -> Array:
        clipped = jnp.clip(sample.ratio, sample.low, sample.high)
        return jnp.minimum(sample.gain, clipped * sample.advantage)


class StrictClip(Objective):
    """clip(r)A: no gradient outside the range, even back towards it."""

    name = "ratio_strict"

    def __call__(self, sample: Sample) -> Array:
        return jnp.clip(sample.ratio, sample.low, sample.high) * sample.advantage


class Rollback(Objective):
    """PPO-RB: past the bound b, (αr + (1−α)b)A, which pushes the ratio back."""

    name = "ratio_rollback"
    slope: float = slope(-0.3)

    def __call__(self, sample: Sample) -> Array:
        bound = jnp.where(sample.advantage >= 0, sample.high, sample.low)
        rolled_back = (self.slope * sample.ratio + (1 - self.slope) * bound) * sample.advantage
        return jnp.where(overshot(sample), rolled_back, sample.gain)


class ConstantRollback(Objective):
    """Past the bound, ±αr: a push back that does not grow with the advantage."""

    name = "ratio_rollback_constant"
    slope: float = slope(-0.3)

    def __call__(self, sample: Sample) -> Array:
        rolled_back = jnp.where(sample.advantage >= 0, 1, -1) * self.slope * sample.ratio
        return jnp.where(overshot(sample), rolled_back, sample.gain)
