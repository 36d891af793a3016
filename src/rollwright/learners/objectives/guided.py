"""TRGPPO (Wang et al. 2019): each sample's clip range is the widest within a KL range."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from rollwright.errors import SettingError
from rollwright.learners.objectives.base import Sample
from rollwright.learners.objectives.ratio import Clip, Rollback, overshot
from rollwright.maths.clip_ranges import categorical_bounds, gaussian_bounds, gaussian_kl_range
from rollwright.maths.distributions import FlatAction, Joint
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import scheduled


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
