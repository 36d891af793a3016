"""Running normalisation of observations and rewards.

Statistics move only at updates. So a rollout is acted and learned from under the same ones,
and the policy that acted can be evaluated again exactly.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from rollwright.envs.precision import Split, needs_low_bits, with_low_bits
from rollwright.maths.layout import Layout
from rollwright.maths.returns import running_returns
from rollwright.maths.trees import where
from rollwright.settings.agent import Normalization
from rollwright.team import PRESENT
from rollwright.transition import Transition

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

    def including(
        self, samples: Array, rounding: "Moments", counted: Array | None = None
    ) -> tuple["Moments", "Moments"]:
        """Merge in a batch, or those of it that are `counted` (Chan, Golub and LeVeque 1979).

        `rounding` starts as zeros, and carries what float32 has dropped from each sum (Kahan
        1965). After 2²⁴ samples, that is the whole of one more.
        """
        samples = samples.reshape(-1, *self.mean.shape).astype(self.mean.dtype)
        count: Any = len(samples) if counted is None else counted.sum(dtype=self.seen.dtype)
        rows = None if counted is None else counted.reshape(-1, *[1] * self.mean.ndim)
        origin = samples[0 if counted is None else counted.argmax()]
        near_zero = samples - origin  # a long sum of large numbers would lose their spread
        mean, variance = origin + near_zero.mean(0, where=rows), near_zero.var(0, where=rows)
        share, shift = count / (self.seen + count), mean - self.mean
        spread = (1 - share) * shift**2 + variance - self.variance
        changes: Any = share * shift, share * spread, count
        owed = [change + dropped for change, dropped in zip(changes, rounding, strict=True)]
        merged = Moments(*map(jnp.add, self, owed))
        dropped = Moments(*(owed[i] - (merged[i] - self[i]) for i in range(3)))
        merged = merged._replace(variance=jnp.maximum(merged.variance, 0.0))
        # The first batch stands alone: beside the initial variance, a tiny one would round off.
        alone = Moments(mean, variance, merged.seen), Moments(*map(jnp.zeros_like, self))
        included = where(self.seen > 0, (merged, dropped), alone)
        return included if counted is None else where(count > 0, included, (self, rounding))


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
    low_bits: dict[int, Array] = eqx.field(default_factory=dict)
    """What float32 drops from the mean of each wide leaf, by its index."""

    @classmethod
    def of(cls, layout: Layout, settings: Normalization) -> "Normalizer":
        """A normaliser that has seen nothing."""
        observations = tuple(
            _unit_moments(leaf.shape)
            if settings.norm_obs and not (leaf.discrete or leaf.is_image)
            else None
            for leaf in layout.leaves
        )
        low_bits: dict[int, Any] = {
            index: np.zeros(leaf.shape, np.float32)
            for index, leaf in enumerate(layout.leaves)
            if settings.norm_obs and leaf.is_wide
        }
        returns = _unit_moments(()) if settings.norm_reward else None
        return cls(observations, returns, layout, settings, low_bits)

    def observation(self, raw: Any) -> Any:
        """Standardise and clip an observation, with any leading axes."""
        bound, arrays = self.settings.clip_obs, self.layout.split(raw)
        for index, seen in enumerate(self.observations):
            if seen is not None:
                centred = _minus(arrays[index], seen.mean)
                if index in self.low_bits:
                    centred -= self.low_bits[index]
                arrays[index] = jnp.clip(centred / seen.deviation, -bound, bound)
        return self.layout.join(arrays)

    def needs_float64(self, index: int) -> bool:
        """Whether float32 would blur what this leaf's statistics tell apart."""
        seen = self.observations[index]
        if seen is None or index not in self.low_bits:
            return False
        return needs_low_bits(np.asarray(seen.mean), np.sqrt(np.asarray(seen.variance) + SMALLEST))

    def observations_of(self, rows: Transition) -> Transition:
        """The rows with both observations normalised."""
        rows = with_low_bits(self.layout, rows, Split)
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
        observation = with_low_bits(self.layout, rollout, Split).observation
        arrays = *self.layout.split(observation), totals
        moments, dropped = [*self.observations, self.returns], list(rounding)
        low_bits, counted = dict(self.low_bits), rollout.extras.get(PRESENT)
        for index, (seen, owed) in enumerate(zip(moments, rounding, strict=True)):
            if seen is None or owed is None:
                continue
            if index in low_bits:
                merged = _including_wide(seen, low_bits[index], arrays[index], owed, counted)
                moments[index], low_bits[index], dropped[index] = merged
            else:
                moments[index], dropped[index] = seen.including(arrays[index], owed, counted)
        absorbed = Normalizer(
            tuple(moments[:-1]), moments[-1], self.layout, self.settings, low_bits
        )
        return absorbed, carried, tuple(dropped)


def _minus(array: Array | Split, origin: Array) -> Array:
    return (array.rounded - origin) + array.low_bits if isinstance(array, Split) else array - origin


def _including_wide(
    seen: Moments, low_bits: Array, samples: Array | Split, rounding: Moments, counted: Array | None
) -> tuple[Moments, Array, Moments]:
    """`Moments.including`, measured from an origin near the samples, where float32 is fine."""
    rounded = samples.rounded if isinstance(samples, Split) else samples
    origin = jnp.where(seen.seen > 0, seen.mean, rounded.reshape(-1, *low_bits.shape)[0])
    centred = _minus(samples, origin)
    near, rounding = seen._replace(mean=low_bits).including(centred, rounding, counted)
    mean = origin + near.mean
    return near._replace(mean=mean), near.mean - (mean - origin), rounding
