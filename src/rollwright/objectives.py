"""PPO's surrogate objectives, for `objective=`."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Float

from rollwright.errors import SettingError, unknown
from rollwright.maths.distributions import FlatAction, Joint
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import Tunable, scheduled

__all__ = [
    "NAMED",
    "AdaptiveKL",
    "Clip",
    "ConstantKLRollback",
    "ConstantRollback",
    "GuidedClip",
    "GuidedRollback",
    "KLClip",
    "KLRatioRollback",
    "KLRollback",
    "Objective",
    "Rollback",
    "Sample",
    "StrictClip",
    "StrictKLClip",
    "TrulyPPO",
    "Unclipped",
    "check",
    "get",
]


class Sample(NamedTuple):
    """What an objective knows of each transition in a minibatch."""

    ratio: Float[Array, "*batch"]
    """r: the new policy's probability of the action over the old one's."""
    advantage: Float[Array, "*batch"]
    """A, standardised unless `normalize_advantage` is off."""
    kl: Float[Array, "*batch"]
    """K: the exact KL(old ‖ new) in this state, or the objective's other `distance`."""
    progress: ArrayLike = 0.0
    """The share of training that is done, rising from 0 to 1."""
    low: ArrayLike = 0.8
    """The ratio's lower bound: 1 − `clip_range`, unless the objective sets its own."""
    high: ArrayLike = 1.2
    """The ratio's upper bound."""
    penalty: ArrayLike = 1.0
    """β, as the objective's `next_penalty` last set it."""

    @property
    def gain(self) -> Float[Array, "*batch"]:
        """rA, the plain importance-weighted objective."""
        return self.ratio * self.advantage


class Objective(Tunable, abc.ABC):
    """A per-sample value to maximise. Only `__call__` must be written."""

    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, sample: Sample) -> Float[Array, "*batch"]:
        """J for each sample."""

    def triggered(self, sample: Sample) -> Bool[Array, "*batch"]:
        """The event that `train/clip_fraction` counts."""
        return (sample.ratio < sample.low) | (sample.ratio > sample.high)

    def bounds(self, old: Joint, action: FlatAction, clip_range: ArrayLike) -> tuple[Any, Any]:
        """Each sample's `low` and `high`, worked out once a rollout."""
        return 1 - clip_range, 1 + clip_range

    def divergence(self, old: Joint, new: Joint) -> Float[Array, "*batch"]:
        """Each sample's `kl`."""
        return old.kl(new)

    def next_penalty(self, sample: Sample) -> Float[Array, ""] | None:
        """The `penalty` for the next update, given the whole rollout after this one."""
        return None

    def refuse_unfit(self, actions: Layout) -> None:
        """Raise if this objective makes no sense for these actions."""

    def describe(self) -> dict[str, Any] | None:
        is_ours = type(self).__module__.startswith("rollwright.")
        return {"name": self.name, **self.values()} if is_ours else None


# Objectives that watch the probability ratio (Schulman et al. 2017; Wang, He and Tan 2019)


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


# Objectives that watch the distance between policies (Wang, He and Tan 2019)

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


# TRGPPO (Wang et al. 2019): each sample's clip range is the widest within a KL range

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


class GuidedClip(Clip):
    """PPO's clipping, between bounds that give unlikely actions more room.

    An action with several parts splits δ evenly among them, and multiplies their bounds.
    """

    name = "kl2clip"
    kl_range: float | None = setting(
        None,
        checks.optional(scheduled(0, above=True)),
        "δ; None derives it from clip_range for Box actions, and is 0.03 for any others",
    )
    width: float = setting(1.0, scheduled(0), "scales each bound's distance from 1")
    blend: float = setting(0.0, scheduled(0, 1), "how far the bounds move to those of blend_to")
    blend_to: str = setting(
        "clip_range",
        checks.choice("blend_to", ("clip_range", "mean_action")),
        "1 ± clip_range, or the bounds of a Gaussian's mean action",
    )

    def triggered(self, sample: Sample) -> Array:
        return overshot(sample)

    def bounds(self, old: Joint, action: FlatAction, clip_range: ArrayLike) -> tuple[Any, Any]:
        own = self._solve(old, action, clip_range)
        if self.blend_to == "mean_action":
            other = self._solve(old, old.mode(), clip_range)
        else:
            other = super().bounds(old, action, clip_range)
        low, high = (
            1 + self.width * ((1 - self.blend) * start + self.blend * end - 1)
            for start, end in zip(own, other, strict=True)
        )
        return low, high

    def _solve(self, old: Joint, action: FlatAction, clip_range: ArrayLike) -> tuple[Any, Any]:
        gaussian, choices = old
        total: Any = 0.03 if self.kl_range is None else self.kl_range
        if choices is None and gaussian is not None and self.kl_range is None:
            total = gaussian_kl_range(clip_range, gaussian.mean.shape[-1])
        parts = (gaussian is not None) + (0 if choices is None else choices.log_probs.shape[-2])
        low = high = jnp.float32(1)
        if gaussian is not None and action.continuous is not None:
            low, high = gaussian_bounds(gaussian.standard_score(action.continuous), total / parts)
        if choices is not None and action.discrete is not None:
            probabilities = jnp.exp(choices.log_prob_each(action.discrete))
            lows, highs = categorical_bounds(probabilities, total / parts)
            low, high = low * lows.prod(-1), high * highs.prod(-1)
        return low, high

    def refuse_unfit(self, actions: Layout) -> None:
        if self.blend_to == "mean_action" and actions.options:
            raise SettingError(f'blend_to="mean_action" needs Box actions, not {actions.space}.')


class GuidedRollback(Rollback, GuidedClip):
    """PPO-RB's rollback, at TRGPPO's bounds."""

    name = "kl2clip_rollback"


# The ways to name one


NAMED: dict[str, type[Objective]] = {
    objective.name: objective
    for objective in (
        Clip,
        StrictClip,
        Rollback,
        ConstantRollback,
        Unclipped,
        KLClip,
        StrictKLClip,
        KLRatioRollback,
        KLRollback,
        ConstantKLRollback,
        TrulyPPO,
        AdaptiveKL,
        GuidedClip,
        GuidedRollback,
    )
}
"""Each shipped objective's class, by the name that `objective=` takes."""


def get(name: str, **parameters: Any) -> Objective:
    """The objective of this name, with the published MuJoCo values for what is not given."""
    if name not in NAMED:
        raise SettingError(unknown("objective", name, NAMED))
    return NAMED[name](**parameters)


def check(value: Any) -> Any:
    """A value of PPO's `objective` in its normal form. A name stays a name."""
    if isinstance(value, Mapping) and "name" in value:
        return get(**value)
    if isinstance(value, str):
        return get(value).name
    if isinstance(value, type) or not callable(value):
        raise SettingError(
            "objective must be a name, {name: ..., ...}, an object from rw.objectives, or a "
            f"function, got {value!r:.200}."
        )
    return value
