"""Action distributions and the distances between them. Leading axes are batch axes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.maths.layout import Layout

_ILLEGAL = -1e9  # finite, so that 0 × log 0 and its gradient are 0 without special cases


class Gaussian(NamedTuple):
    """Independent normal variables."""

    mean: Float[Array, "*batch size"]
    log_std: Float[Array, "*#batch size"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch size"]:
        """A reparameterised draw."""
        normal = jax.random.normal(key, self.mean.shape, jnp.float32)
        return self.mean + jnp.exp(self.log_std) * normal

    def mode(self) -> Float[Array, "*batch size"]:
        """The likeliest value."""
        return self.mean

    def standard_score(self, value: Array) -> Float[Array, "*batch size"]:
        """How many deviations each element lies from its mean."""
        return (value - self.mean) * jnp.exp(-self.log_std)

    def log_prob(self, value: Array) -> Float[Array, "*batch"]:
        """The log-density, summed over the last axis."""
        terms = -0.5 * self.standard_score(value) ** 2 - self.log_std
        return (terms - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats, summed over the last axis."""
        terms = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return jnp.broadcast_to(terms.sum(-1), self.mean.shape[:-1])

    def kl(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        shift = other.standard_score(self.mean)
        return (0.5 * (jnp.expm1(2 * log_ratio) + shift**2) - log_ratio).sum(-1)

    def wasserstein(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """The squared 2-Wasserstein distance."""
        spread = jnp.exp(self.log_std) - jnp.exp(other.log_std)
        return ((self.mean - other.mean) ** 2 + spread**2).sum(-1)


class SquashedGaussian(NamedTuple):
    """The tanh of a Gaussian."""

    gaussian: Gaussian

    def sample(self, key: PRNGKeyArray) -> tuple[Float[Array, "*batch size"], Array]:
        """A reparameterised draw, and its log-probability."""
        normal = jax.random.normal(key, self.gaussian.mean.shape, jnp.float32)
        value = self.gaussian.mean + jnp.exp(self.gaussian.log_std) * normal
        # From the draw itself: recovering it from the value fails when the deviation is tiny.
        terms = -0.5 * normal**2 - self.gaussian.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(value), terms.sum(-1) - _log_slope(value)

    def mode(self) -> Float[Array, "*batch size"]:
        """The tanh of the mean: the deterministic action."""
        return jnp.tanh(self.gaussian.mean)

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        """Of an action from −1 to 1. One on a bound is first moved just inside."""
        value = jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6))
        return self.gaussian.log_prob(value) - _log_slope(value)


def _log_slope(value: Array) -> Array:
    """Σ log(1 − tanh²), in a form that stays exact far from zero."""
    return (2 * (math.log(2) - value - jax.nn.softplus(-2 * value))).sum(-1)


def batched_index(values: Float[Array, "*batch options"], index: Int[Array, "*#batch"]) -> Array:
    """Each row's value at its index."""
    # A comparison fuses with its neighbours; a gather's gradient would be a scatter.
    return jnp.where(index[..., None] == jnp.arange(values.shape[-1]), values, 0.0).sum(-1)


class Categorical(NamedTuple):
    """Several independent choices. Those with fewer options are padded with illegal ones."""

    log_probs: Float[Array, "*batch choices options"]

    @classmethod
    def of(cls, logits: Array, legal: Bool[Array, "..."] | None = None) -> "Categorical":
        """Normalise `logits` over the legal options."""
        if legal is not None:
            logits = jnp.where(legal, logits, _ILLEGAL)
        return cls(jax.nn.log_softmax(logits))

    @property
    def probs(self) -> Float[Array, "*batch choices options"]:
        """Of each option."""
        return jnp.exp(self.log_probs)

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*batch choices"]:
        """An option for each choice."""
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> Int[Array, "*batch choices"]:
        """The likeliest option of each choice."""
        return self.log_probs.argmax(-1)

    def log_prob_each(self, value: Array) -> Float[Array, "*batch choices"]:
        """Of the option taken in each choice."""
        return batched_index(self.log_probs, value)

    def log_prob(self, value: Array) -> Float[Array, "*batch"]:
        """Summed over the choices."""
        return self.log_prob_each(value).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats, summed over the choices."""
        return -(self.probs * self.log_probs).sum((-2, -1))

    def kl(self, other: "Categorical") -> Float[Array, "*batch"]:
        """KL(self ‖ other)."""
        return (self.probs * (self.log_probs - other.log_probs)).sum((-2, -1))

    def total_variation(self, other: "Categorical") -> Float[Array, "*batch"]:
        """½ Σ |Δp|, summed over the choices."""
        return 0.5 * jnp.abs(self.probs - other.probs).sum((-2, -1))


class OneHot(NamedTuple):
    """One choice, whose values are one-hot vectors. It has the methods of a `SquashedGaussian`."""

    log_probs: Float[Array, "*batch options"]

    @property
    def probs(self) -> Float[Array, "*batch options"]:
        """Of each option."""
        return jnp.exp(self.log_probs)

    def masked(self, legal: Bool[Array, "*batch options"] | None) -> "OneHot":
        """Normalised over the legal options."""
        return self if legal is None else OneHot(Categorical.of(self.log_probs, legal).log_probs)

    def sample(self, key: PRNGKeyArray) -> tuple[Float[Array, "*batch options"], Array]:
        """A draw, which has no gradient, and its log-probability."""
        value = self._vector(jax.random.categorical(key, self.log_probs))
        return value, self.log_prob(value)

    def mode(self) -> Float[Array, "*batch options"]:
        """The likeliest option."""
        return self._vector(self.log_probs.argmax(-1))

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        """Of a one-hot vector."""
        return (action * self.log_probs).sum(-1)

    def _vector(self, index: Array) -> Array:
        return (index[..., None] == np.arange(self.log_probs.shape[-1])).astype(jnp.float32)


class FlatAction(NamedTuple):
    """Any action as two vectors: its real numbers, and its choices counted from 0."""

    continuous: Float[Array, "*batch size"] | None
    discrete: Int[Array, "*batch choices"] | None

    @classmethod
    def of(cls, layout: Layout, action: Any) -> "FlatAction":
        """From an action that is nested like its space."""
        reals, choices = [], []
        for leaf, array in layout.pairs(action):
            flat = array.reshape(*leaf.batch_shape(array), leaf.size)
            if leaf.discrete:
                choices.append(flat - leaf.low.ravel().astype(np.int32))
            else:
                reals.append(flat)
        return cls(*(jnp.concatenate(part, -1) if part else None for part in (reals, choices)))

    def nested(self, layout: Layout) -> Any:
        """Undo `of`. Real numbers are not clipped: that is for the environment alone."""
        rest: list[Any] = list(self)
        arrays = []
        for leaf in layout.leaves:
            left = rest[leaf.discrete]
            flat, rest[leaf.discrete] = left[..., : leaf.size], left[..., leaf.size :]
            array = flat.reshape((*flat.shape[:-1], *leaf.shape))
            arrays.append(array + leaf.low.astype(np.int32) if leaf.discrete else array)
        return layout.join(arrays)


class Joint(NamedTuple):
    """The product of an action's continuous and discrete parts; either may be absent."""

    continuous: Gaussian | None
    discrete: Categorical | None

    def sample(self, key: PRNGKeyArray) -> FlatAction:
        """A draw of both parts."""
        keys = (key, key) if None in self else jax.random.split(key)
        return FlatAction(
            None if self.continuous is None else self.continuous.sample(keys[0]),
            None if self.discrete is None else self.discrete.sample(keys[1]),
        )

    def mode(self) -> FlatAction:
        """The likeliest action."""
        return FlatAction(*(None if part is None else part.mode() for part in self))

    def log_prob(self, action: FlatAction) -> Float[Array, "*batch"]:
        """Summed over both parts."""
        return self._total("log_prob", action)

    def entropy(self) -> Float[Array, "*batch"]:
        """In nats, summed over both parts."""
        return self._total("entropy")

    def kl(self, other: "Joint") -> Float[Array, "*batch"]:
        """KL(self ‖ other), exactly."""
        return self.distance(other, "kl")

    def distance(self, other: "Joint", name: str) -> Float[Array, "*batch"]:
        """One of `kl`, `wasserstein` (continuous only) and `total_variation` (discrete only)."""
        return self._total(name, other)

    def _total(self, method: str, *by_part: tuple[Any, Any]) -> Array:
        first, *rest = (
            getattr(part, method)(*arguments)
            for part, *arguments in zip(self, *by_part, strict=True)
            if part is not None
        )
        return sum(rest, first)
