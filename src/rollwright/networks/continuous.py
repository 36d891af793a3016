"""Actors and critics for bounded continuous actions. They pass each other unit actions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright.maths.distributions import Gaussian, SquashedGaussian
from rollwright.maths.randomness import branch
from rollwright.maths.trees import polyak
from rollwright.networks.action_scale import ActionScale, UnitAction
from rollwright.networks.heads import StateDependentNoise
from rollwright.networks.layers import MLP
from rollwright.networks.memory import AnyEncoder
from rollwright.settings.noise import ActionNoise
from rollwright.transition import Decision, Situation


class DeterministicActor(eqx.Module):
    """A deterministic policy."""

    encoder: AnyEncoder
    layers: MLP

    def __call__(self, observation: Any) -> UnitAction:
        return jnp.tanh(self.layers(self.encoder(observation)))


class SquashedGaussianActor(eqx.Module):
    """A Gaussian policy, squashed by tanh. Its deviation is an output, or else gSDE's."""

    encoder: AnyEncoder
    layers: MLP
    """Gives the means, and after them the log deviations unless there is `noise`."""
    noise: StateDependentNoise | None = None
    clip_mean: float = eqx.field(static=True, default=0.0)

    def __call__(self, observation: Any) -> SquashedGaussian:
        features = self.encoder(observation)
        if self.noise is not None:
            latent = self.layers.hidden(features)
            return SquashedGaussian(Gaussian(self._mean(latent), self.noise(latent)))
        mean, log_std = jnp.split(self.layers(features), 2, -1)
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

    encoder: AnyEncoder | None
    heads: tuple[Callable[[Array], Array], ...]
    """Each reads the features and then any action, with any leading axes."""

    def __call__(
        self,
        observation: Any,
        action: UnitAction | None,
        actor: Any,
    ) -> Float[Array, "critics *batch outputs"]:
        if self.encoder is None:
            features = jax.lax.stop_gradient(actor.encoder(observation))
        else:
            features = self.encoder(observation)
        inputs = features if action is None else jnp.concatenate([features, action], -1)
        return jnp.stack([head(inputs) for head in self.heads])


class ActorAndCritics(eqx.Module):
    """An actor and its critics, with their lagging copies.

    Every method takes observations with any leading axes, and unit actions.
    """

    actor: Any
    critics: Critics
    target_actor: Any
    """None if no target needs it."""
    target_critics: Critics
    log_ent_coef: Float[Array, ""] | None
    """The logarithm of SAC's temperature, if that is learned."""
    scale: ActionScale = eqx.field(static=True)

    @property
    def lagging_actor(self) -> Any:
        """The one whose encoder the target critics read, if they have none."""
        return self.target_actor or self.actor

    def policy(self, observation: Any, mask: Array | None = None) -> Any:
        """The actor's distribution, under any action mask."""
        return self.actor(observation)

    def draw(
        self, observation: Any, mask: Array | None, key: PRNGKeyArray
    ) -> tuple[UnitAction, Float[Array, "*batch"]]:
        """An action and its log-probability, with which to estimate a mean under the policy."""
        return self.actor(observation).sample(key)

    def q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each critic's value."""
        return self.critics(observation, action, self.actor)[..., 0]

    def target_q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each target critic's value."""
        return self.target_critics(observation, action, self.lagging_actor)[..., 0]

    def combined(
        self,
        q: Callable[..., Array],
        combine: Callable[[Array], Array],
        observation: Any,
        action: UnitAction,
    ) -> Float[Array, " batch"]:
        """One value for what `draw` gave, from those that `q` or `target_q` has for each critic."""
        return combine(q(observation, action))

    def with_targets_moved(self, tau: ArrayLike) -> Self:
        """With each lagging copy a share `tau` of the way to the network that it follows."""
        return dataclasses.replace(
            self,
            target_actor=self.target_actor and polyak(self.target_actor, self.actor, tau),
            target_critics=self.target_critics and polyak(self.target_critics, self.critics, tau),
        )

    def initial_noise(self, noise: ActionNoise | None) -> Float[Array, " actions"] | None:
        """The memory that `decide` needs at the start of an episode."""
        return None if noise is None else jnp.full(self.scale.size, noise.initial(), jnp.float32)

    def decide(
        self,
        action: Float[Array, " actions"],
        situation: Situation,
        key: PRNGKeyArray,
        noise: ActionNoise | None,
        *,
        uniform_warm_up: bool = True,
    ) -> Decision:
        """Add `noise` to the policy's action, or replace it during the warm-up; and scale it."""
        drawn = None
        if noise is not None:
            normal = jax.random.normal(branch(key, 0), action.shape, jnp.float32)
            drawn = noise.draw(situation.memory, normal)
            action = jnp.clip(action + drawn, -1, 1)
        if uniform_warm_up and not situation.deterministic:
            uniform = jax.random.uniform(key, action.shape, jnp.float32, minval=-1, maxval=1)
            action = jnp.where(situation.warming_up, uniform, action)
        return Decision(self.scale.from_unit(action), drawn)
