"""Distributions of returns, as probabilities on evenly spaced atoms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Support(NamedTuple):
    """`size` atoms from `low` to `high`."""

    low: float
    high: float
    size: int

    @property
    def atoms(self) -> Any:
        return np.linspace(self.low, self.high, self.size, dtype=np.float32)

    def mean(self, probs: Float[Array, "*batch atoms"]) -> Float[Array, "*batch"]:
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
        return jax.lax.platform_dependent(place, probs, cpu=self._scattered, default=self._summed)

    def _scattered(self, place: Array, probs: Array) -> Array:
        lower = jnp.clip(place.astype(jnp.int32), 0, self.size - 2)
        upper_share = place - lower
        index = lower + self.size * np.arange(len(place), dtype=np.int32)[:, None]
        masses = jnp.zeros(len(place) * self.size).at[index].add(probs * (1 - upper_share))
        return masses.at[index + 1].add(probs * upper_share).reshape(len(place), self.size)

    def _summed(self, place: Array, probs: Array) -> Array:
        """Quadratic, but an accelerator's scatter would add in an order that varies."""
        shares = jax.nn.relu(1 - jnp.abs(place[..., None] - np.arange(self.size)))
        return (probs[..., None] * shares).sum(-2)


def cross_entropy(
    target: Float[Array, "*#batch atoms"], logits: Float[Array, "*batch atoms"]
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """The loss of predicting `target` by these logits, and the KL divergence within that loss."""
    losses = -(target * jax.nn.log_softmax(logits)).sum(-1)
    return losses, losses - jax.scipy.special.entr(target).sum(-1)
