"""TRGPPO (Wang et al. 2019): each sample's clip range is the widest within a KL range."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from rollwright.errors import SettingError
from rollwright.learners.objectives.base import Sample
from rollwright.learners.objectives.ratio import Clip, Rollback, overshot
from rollwright.maths.distributions import FlatAction, Joint
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import scheduled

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
