"""Objectives that watch the distance between policies (Wang, He and Tan 2019)."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from rollwright.errors import SettingError
from rollwright.learners.objectives.base import Objective, Sample
from rollwright.learners.objectives.ratio import slope
from rollwright.maths.distributions import Joint
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import scheduled

_OTHER_RANGES = {"wasserstein": 0.05, "total_variation": 0.02}


class TrustRegion(Objective):
    """An objective with a limit δ on the distance K."""

    usual_range: ClassVar[float] = 0.03
    kl_range: float | None = setting(
        None, checks.optional(scheduled(0, above=True)), "δ; None takes the published value"
    )
    distance: str = setting(
        "kl", checks.choice("distance", ["kl", *_OTHER_RANGES]), "what K measures"
    )

    @property
    def limit(self) -> Any:
        """δ."""
        usual = _OTHER_RANGES.get(self.distance, self.usual_range)
        return usual if self.kl_range is None else self.kl_range

    def triggered(self, sample: Sample) -> Array:
        """Outside the region, and better off than the old policy."""
        return (sample.kl >= self.limit) & (sample.gain > sample.advantage)

    def divergence(self, old: Joint, new: Joint) -> Array:
        return old.distance(new, self.distance)

    def refuse_unfit(self, actions: Layout) -> None:
        if self.distance == "wasserstein" and actions.options:
            raise SettingError(f"The Wasserstein distance needs Box actions, not {actions.space}.")
        if self.distance == "total_variation" and actions.continuous_size:
            raise SettingError(f"Total variation needs discrete actions, not {actions.space}.")


class KLClip(TrustRegion):
    """TR-PPO: once triggered, no gradient."""

    name = "kl"
    usual_range = 0.035

    def __call__(self, sample: Sample) -> Array:
        return jnp.where(self.triggered(sample), stop_gradient(sample.gain), sample.gain)


class StrictKLClip(KLClip):
    """No gradient outside the region, even for a sample that is worse off."""

    name = "kl_strict"
    usual_range = 0.025

    def triggered(self, sample: Sample) -> Array:
        return sample.kl >= self.limit


class KLRatioRollback(TrustRegion):
    """TR-PPO-RB: once triggered, the value of rA with α times its gradient."""

    name = "kl_ratiorollback"
    slope: float = slope(-0.05)

    def __call__(self, sample: Sample) -> Array:
        rolled_back = self.slope * sample.gain + stop_gradient((1 - self.slope) * sample.gain)
        return jnp.where(self.triggered(sample), rolled_back, sample.gain)


class KLRollback(TrustRegion):
    """Once triggered, αK|A|."""

    name = "kl_klrollback"
    slope: float = slope(-0.1)

    def __call__(self, sample: Sample) -> Array:
        rolled_back = self.slope * sample.kl * jnp.abs(sample.advantage)
        return jnp.where(self.triggered(sample), rolled_back, sample.gain)


class ConstantKLRollback(TrustRegion):
    """Once triggered, αK."""

    name = "kl_klrollback_constant"
    slope: float = slope(-0.4)

    def __call__(self, sample: Sample) -> Array:
        return jnp.where(self.triggered(sample), self.slope * sample.kl, sample.gain)


class TrulyPPO(TrustRegion):
    """Truly PPO: once triggered, ηrA + αK."""

    name = "kl_klrollback_constant_withratio"
    slope: float = slope(-5.0)
    ratio_weight: float = setting(1.0, scheduled(0), "η")

    def __call__(self, sample: Sample) -> Array:
        rolled_back = self.ratio_weight * sample.gain + self.slope * sample.kl
        return jnp.where(self.triggered(sample), rolled_back, sample.gain)


class AdaptiveKL(TrustRegion):
    """rA − βK, with β halved or doubled after an update whose mean K misses δ by 1.5 times."""

    name = "adaptivekl"
    usual_range = 0.01

    def __call__(self, sample: Sample) -> Array:
        return sample.gain - sample.penalty * sample.kl

    def triggered(self, sample: Sample) -> Array:
        return jnp.zeros_like(sample.ratio, bool)

    def next_penalty(self, sample: Sample) -> Array:
        mean = sample.kl.mean()
        factor = jnp.where(mean < self.limit / 1.5, 0.5, jnp.where(mean > 1.5 * self.limit, 2, 1))
        # Unbounded, a long quiet spell would round β to 0, from which no doubling returns.
        return jnp.clip(sample.penalty * factor, 2.0**-20, 2.0**20)
