"""Running normalisation of observations and rewards.

Statistics move only at updates. So a rollout is acted and learned from under the same ones,
and the policy that acted can be evaluated again exactly.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from rollwright.experience.transition import Transition
from rollwright.maths.layout import Layout
from rollwright.maths.moments import SMALLEST, Moments
from rollwright.maths.returns import running_returns
from rollwright.settings.agent import Normalization

Rounding = tuple[Moments | None, ...]
"""What float32 has dropped from the statistics of each leaf, and then of the returns."""


def _unit_moments(shape: tuple[int, ...]) -> Moments:
    arrays: Any = np.zeros(shape, np.float32), np.ones(shape, np.float32), np.zeros((), np.float32)
    return Moments(*arrays)


class Normalizer(eqx.Module):
    """Statistics for each Box leaf that is not an image, and for discounted returns."""

    observations: tuple[Moments | None, ...]
    returns: Moments | None
    layout: Layout = eqx.field(static=True)
    settings: Normalization = eqx.field(static=True)

    @classmethod
    def of(cls, layout: Layout, settings: Normalization) -> "Normalizer":
        """A normaliser that has seen nothing."""
        observations = tuple(
            _unit_moments(leaf.shape)
            if settings.norm_obs and not (leaf.discrete or leaf.is_image)
            else None
            for leaf in layout.leaves
        )
        return cls(
            observations, _unit_moments(()) if settings.norm_reward else None, layout, settings
        )

    def observation(self, raw: Any) -> Any:
        """Standardise and clip an observation, with any leading axes."""
        bound = self.settings.clip_obs
        return self.layout.join(
            array if seen is None else jnp.clip((array - seen.mean) / seen.deviation, -bound, bound)
            for seen, array in zip(self.observations, self.layout.split(raw), strict=True)
        )

    def observations_of(self, rows: Transition) -> Transition:
        """The rows with both observations normalised."""
        return rows._replace(
            observation=self.observation(rows.observation),
            next_observation=self.observation(rows.next_observation),
        )

    def rewards(self, rows: Transition) -> Transition:
        """The rows with their rewards scaled and clipped."""
        if self.returns is None:
            return rows
        bound = self.settings.clip_reward
        return rows._replace(reward=jnp.clip(rows.reward / self.returns.deviation, -bound, bound))

    def no_rounding(self) -> Rounding:
        """What `absorb` takes at first."""
        return jax.tree.map(np.zeros_like, (*self.observations, self.returns))

    def absorb(
        self,
        rollout: Transition,
        carried: Float[Array, " envs"],
        rounding: Rounding,
        discount: ArrayLike,
    ) -> tuple["Normalizer", Float[Array, " envs"], Rounding]:
        """The statistics that include a raw rollout, and the returns and rounding to carry on."""
        totals: Any = None
        if self.returns is not None:
            carried, totals = running_returns(
                carried, rollout.reward, rollout.ended, discount=discount
            )
        arrays = *self.layout.split(rollout.observation), totals
        merged = [
            seen.including(array, dropped) if seen and dropped else (None, None)
            for seen, array, dropped in zip(
                (*self.observations, self.returns), arrays, rounding, strict=True
            )
        ]
        moments, rounding = zip(*merged, strict=True)
        return Normalizer(moments[:-1], moments[-1], self.layout, self.settings), carried, rounding


def in_numpy(mean: Any, variance: Any, bound: float) -> Callable[[Any], Any]:
    """`Normalizer.observation` without JAX, for one leaf."""
    mean, deviation = np.asarray(mean)[None], np.sqrt(np.asarray(variance)[None] + SMALLEST)
    low, high = np.full_like(mean, -bound), np.full_like(mean, bound)
    return lambda raw: np.minimum(np.maximum((raw - mean) / deviation, low), high)
