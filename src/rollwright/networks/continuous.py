"""Actors and critics for bounded continuous actions.

Between themselves, they pass *unit actions*: flat vectors from −1 to 1. `ActionScale` converts.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.maths.distributions import Gaussian, SquashedGaussian
from rollwright.maths.layout import Layout
from rollwright.networks.encoders import Encoder
from rollwright.networks.heads import StateDependentNoise
from rollwright.networks.layers import Activation, Dense, Initializer, Stack
from rollwright.settings.networks import SquashedNetworkSettings

UnitAction = Float[Array, "*batch actions"]


@dataclasses.dataclass(frozen=True)
class ActionScale:
    """Between unit actions, and actions that are nested and scaled like their space."""

    layout: Layout

    @property
    def size(self) -> int:
        return self.layout.continuous_size

    def to_unit(self, action: Any) -> UnitAction:
        parts = []
        for leaf, array in self.layout.pairs(action):
            middle, half = _middle_and_half(leaf)
            unit = (array - middle) / np.where(half > 0, half, 1)
            parts.append(unit.reshape(*leaf.batch_shape(array), leaf.size))
        return jnp.concatenate(parts, -1)

    def from_unit(self, unit: UnitAction) -> Any:
        arrays = []
        for leaf in self.layout.leaves:
            part, unit = jnp.split(unit, [leaf.size], -1)
            middle, half = _middle_and_half(leaf)
            array = middle + half * part.reshape((*part.shape[:-1], *leaf.shape))
            arrays.append(
                jnp.clip(array, leaf.low.astype(np.float32), leaf.high.astype(np.float32))
            )
        return self.layout.join(arrays)


def _middle_and_half(leaf: Any) -> tuple[Any, Any]:
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    return np.float32((low + high) / 2), np.float32((high - low) / 2)


class MLP(eqx.Module):
    """Hidden layers and a linear output."""

    hidden: Stack
    output: Dense

    def __init__(
        self,
        inputs: int,
        widths: tuple[int, ...],
        outputs: int,
        activation: Activation,
        initializer: Initializer,
    ) -> None:
        self.hidden = Stack(inputs, widths, activation, initializer)
        self.output = initializer.dense(self.hidden.size, outputs)

    def __call__(self, features: Array) -> Array:
        return self.output(self.hidden(features))


class Actor(eqx.Module):
    """A deterministic policy."""

    encoder: Encoder
    layers: MLP

    def __call__(self, observation: Any) -> UnitAction:
        return jnp.tanh(self.layers(self.encoder(observation)))


class SquashedActor(eqx.Module):
    """A Gaussian policy, squashed by tanh. Its deviation is an output, or else gSDE's."""

    encoder: Encoder
    layers: MLP
    noise: StateDependentNoise | None
    clip_mean: float = eqx.field(static=True)

    def __init__(
        self,
        encoder: Encoder,
        widths: tuple[int, ...],
        actions: int,
        settings: SquashedNetworkSettings,
        initializer: Initializer,
        *,
        use_sde: bool,
    ) -> None:
        self.encoder, self.clip_mean = encoder, settings.clip_mean
        outputs = actions if use_sde else 2 * actions
        self.layers = MLP(encoder.size, widths, outputs, settings.activation_fn, initializer)
        log_std: Any = np.full(
            (self.layers.hidden.size, actions), settings.log_std_init, np.float32
        )
        self.noise = StateDependentNoise(log_std, settings.use_expln) if use_sde else None

    def __call__(self, observation: Any) -> SquashedGaussian:
        latent = self.layers.hidden(self.encoder(observation))
        if self.noise is not None:
            return SquashedGaussian(Gaussian(self._mean(latent), self.noise(latent)))
        mean, log_std = jnp.split(self.layers.output(latent), 2, -1)
        return SquashedGaussian(Gaussian(mean, jnp.clip(log_std, -20, 2)))

    def explore(self, observation: Any, key: PRNGKeyArray) -> UnitAction:
        """One gSDE action, under the noise map that `key` picks."""
        assert self.noise is not None
        latent = self.layers.hidden(self.encoder(observation))
        mean = self._mean(latent)
        return jnp.tanh(mean + self.noise.draw(latent, key, len(mean)))

    def _mean(self, latent: Array) -> Array:
        mean = self.layers.output(latent)
        return jnp.clip(mean, -self.clip_mean, self.clip_mean) if self.clip_mean else mean


class Critics(eqx.Module):
    """Several action-value networks over one encoder. Without one, they read the actor's."""

    encoder: Encoder | None
    heads: tuple[MLP, ...]

    def __call__(
        self, observation: Any, action: UnitAction, actor: Actor | SquashedActor
    ) -> Float[Array, "critics *batch outputs"]:
        if self.encoder is None:
            features = jax.lax.stop_gradient(actor.encoder(observation))
        else:
            features = self.encoder(observation)
        inputs = jnp.concatenate([features, action], -1)
        return jnp.stack([head(inputs) for head in self.heads])


class ActorCritics(eqx.Module):
    """An actor and its critics, with their lagging copies.

    Every method takes observations with any leading axes, and unit actions.
    """

    actor: Any
    critics: Critics
    target_actor: Any
    """None if no target needs it."""
    target_critics: Critics
    log_ent_coef: Float[Array, ""] | None
    scale: ActionScale = eqx.field(static=True)

    @property
    def lagging_actor(self) -> Any:
        """The one whose encoder the target critics read, if they have none."""
        return self.target_actor or self.actor

    def q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each critic's value."""
        return self.critics(observation, action, self.actor)[..., 0]

    def target_q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each target critic's value."""
        return self.target_critics(observation, action, self.lagging_actor)[..., 0]
