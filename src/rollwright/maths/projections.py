"""Distributions of returns, as probabilities on evenly spaced atoms."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_TAIL = 0.05  # of a distribution, which may lie beyond an end without moving it
_SLIVER = 1e-6  # the least width, which keeps the atoms apart until returns arrive


class Support(eqx.Module):
    """`size` atoms from `low` to `high`. An end is a fixed float, or an array that can move."""

    low: Any
    high: Any
    size: int = eqx.field(static=True)

    @classmethod
    def between(cls, low: float | None, high: float | None, size: int) -> "Support":
        """An end that is None starts as near to 0 as the other allows, and follows the returns."""

        def moving(other: float | None, outwards: int) -> Any:
            start = outwards * max(outwards * (other or 0), 0)
            return np.array(start + outwards * _SLIVER * max(abs(start), 1), np.float32)

        return cls(
            moving(high, -1) if low is None else low, moving(low, 1) if high is None else high, size
        )

    @property
    def atoms(self) -> Any:
        """Their values, rising."""
        return self.low + (self.high - self.low) * np.linspace(0, 1, self.size, dtype=np.float32)

    def covering(
        self, values: Float[Array, "batch n"], probs: Float[Array, "batch n"]
    ) -> "Support":
        """Wide enough for these distributions, as far as its ends can move.

        Where more than a row's tail lies beyond an end, the end goes to the mean of that part.
        Following every last bit of mass would never stop, since a softmax leaves some on each atom.
        """

        def moved(end: Any, outwards: int) -> Any:
            if not eqx.is_array(end):
                return end
            beyond = outwards * (values - end)
            masses = jnp.where(beyond > 0, probs, 0)
            share = masses.sum(-1)
            gap = (masses * beyond).sum(-1) / share
            return end + outwards * jnp.where((share > _TAIL) & jnp.isfinite(gap), gap, 0).max()

        return Support(moved(self.low, -1), moved(self.high, 1), self.size)

    def mean(self, probs: Float[Array, "*batch atoms"]) -> Float[Array, "*batch"]:
        """The expected return under these probabilities."""
        return (probs * self.atoms).sum(-1)

    def project(
        self, values: Float[Array, "batch n"], probs: Float[Array, "batch n"]
    ) -> Float[Array, "batch atoms"]:
        """Move masses at any values onto the atoms (Bellemare, Dabney and Munos 2017).

        Each is split between its two neighbours, and the nearer gets more. That keeps the mass,
        and the mean too unless a value lies outside the support.
        """
        assert values.shape == probs.shape
        spacing = (self.high - self.low) / (self.size - 1)
        place = jnp.clip((values - self.low) / spacing, 0, self.size - 1)
        cpu, other = (functools.partial(form, self.size) for form in (_scattered, _summed))
        return jax.lax.platform_dependent(place, probs, cpu=cpu, default=other)


def _scattered(size: int, place: Array, probs: Array) -> Array:
    lower = jnp.clip(place.astype(jnp.int32), 0, size - 2)
    upper = probs * (place - lower)
    index = lower + size * np.arange(len(place), dtype=np.int32)[:, None]
    masses = jnp.zeros(len(place) * size, upper.dtype).at[index].add(probs - upper)
    return masses.at[index + 1].add(upper).reshape(len(place), size)


def _summed(size: int, place: Array, probs: Array) -> Array:
    """Quadratic, but an accelerator's scatter would add in an order that varies."""
    shares = jax.nn.relu(1 - jnp.abs(place[..., None] - np.arange(size, dtype=np.int32)))
    return (probs[..., None] * shares).sum(-2)


def cross_entropy(
    target: Float[Array, "*#batch atoms"], logits: Float[Array, "*batch atoms"]
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """The loss of predicting `target` by these logits, and the KL divergence within that loss."""
    losses = -(target * jax.nn.log_softmax(logits)).sum(-1)
    return losses, losses - jax.scipy.special.entr(target).sum(-1)
