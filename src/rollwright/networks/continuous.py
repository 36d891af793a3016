"""Actors and critics for bounded continuous actions.

Between themselves, they pass *unit actions*: flat vectors from −1 to 1. `ActionScale` converts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright.errors import SpaceError
from rollwright.maths.distributions import Gaussian, SquashedGaussian
from rollwright.maths.layout import Layout, Leaf, is_bounded
from rollwright.maths.randomness import branch
from rollwright.maths.trees import polyak
from rollwright.networks.encoders import Encoder, build_encoder
from rollwright.networks.heads import StateDependentNoise
from rollwright.networks.layers import MLP, Initializer
from rollwright.settings.networks import SquashedNetworkSettings
from rollwright.settings.noise import ActionNoise
from rollwright.settings.off_policy import ContinuousSettings
from rollwright.transition import Decision, Situation

UnitAction = Float[Array, "*batch actions"]


@dataclasses.dataclass(frozen=True)
class ActionScale:
    """Between unit actions, and actions that are nested and scaled like their space."""

    layout: Layout

    @property
    def size(self) -> int:
        """The length of a unit action."""
        return self.layout.continuous_size

    def to_unit(self, action: Any) -> UnitAction:
        """From an action of the space, such as `batch.action`."""
        parts = []
        for leaf, array in self.layout.pairs(action):
            middle, half = _middle_and_half(leaf)
            unit = (array - middle) / np.where(half > 0, half, 1)
            parts.append(unit.reshape(*leaf.batch_shape(array), leaf.size))
        return jnp.concatenate(parts, -1)

    def from_unit(self, unit: UnitAction) -> Any:
        """Undo `to_unit`."""
        arrays = []
        for leaf in self.layout.leaves:
            part, unit = unit[..., : leaf.size], unit[..., leaf.size :]
            middle, half = _middle_and_half(leaf)
            array = middle + half * part.reshape((*part.shape[:-1], *leaf.shape))
            arrays.append(
                jnp.clip(array, leaf.low.astype(np.float32), leaf.high.astype(np.float32))
            )
        return self.layout.join(arrays)


def _middle_and_half(leaf: Leaf) -> tuple[Any, Any]:
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    return np.float32((low + high) / 2), np.float32((high - low) / 2)


class DeterministicActor(eqx.Module):
    """A deterministic policy."""

    encoder: Encoder
    layers: MLP

    def __call__(self, observation: Any) -> UnitAction:
        return jnp.tanh(self.layers(self.encoder(observation)))


class SquashedGaussianActor(eqx.Module):
    """A Gaussian policy, squashed by tanh. Its deviation is an output, or else gSDE's."""

    encoder: Encoder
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

    encoder: Encoder | None
    heads: tuple[Callable[[Array], Array], ...]
    """Each reads the features and then the action, with any leading axes."""

    def __call__(
        self,
        observation: Any,
        action: UnitAction,
        actor: DeterministicActor | SquashedGaussianActor,
    ) -> Float[Array, "critics *batch outputs"]:
        if self.encoder is None:
            features = jax.lax.stop_gradient(actor.encoder(observation))
        else:
            features = self.encoder(observation)
        inputs = jnp.concatenate([features, action], -1)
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

    def q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each critic's value."""
        return self.critics(observation, action, self.actor)[..., 0]

    def target_q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        """Each target critic's value."""
        return self.target_critics(observation, action, self.lagging_actor)[..., 0]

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


class NetworkBuilder:
    """Makes actors and critics as a learner's `policy` and `policy_kwargs` describe them.

    `widths` are the hidden layers' where `net_arch` gives none. The methods' `options` go to
    `HiddenLayers`.
    """

    def __init__(
        self,
        learner: ContinuousSettings,
        observation_space: Space[Any],
        action_space: Space[Any],
        key: PRNGKeyArray,
        widths: tuple[int, ...] = (256, 256),
    ) -> None:
        self.scale = ActionScale(Layout(action_space, "action"))
        _refuse_unbounded(self.scale.layout, type(learner).__name__)
        if isinstance(learner.action_noise, ActionNoise):
            learner.action_noise.refuse_unfit(self.scale.size)
        self.observation_space, self.initializer = observation_space, Initializer.from_key(key)
        self._policy, self._settings = learner.policy, learner.policy_kwargs
        usual = (256, 256) if self._settings.uses_nature_cnn(learner.policy) else widths
        self._widths = self._settings.net_arch or {"pi": usual, "qf": usual}

    def encoder(self) -> Encoder:
        """A fresh encoder."""
        return build_encoder(self.observation_space, self.initializer, self._policy, self._settings)

    def deterministic_actor(self, **options: Any) -> DeterministicActor:
        """TD3's actor."""
        encoder = self.encoder()
        return DeterministicActor(encoder, self._mlp(encoder.size, "pi", self.scale.size, options))

    def gaussian_actor(self, *, use_sde: bool = False, **options: Any) -> SquashedGaussianActor:
        """SAC's actor."""
        encoder, actions = self.encoder(), self.scale.size
        layers = self._mlp(encoder.size, "pi", actions if use_sde else 2 * actions, options)
        if not use_sde:
            return SquashedGaussianActor(encoder, layers)
        settings = self._settings
        assert isinstance(settings, SquashedNetworkSettings)
        log_std: Any = np.full((layers.hidden.size, actions), settings.log_std_init, np.float32)
        noise = StateDependentNoise(log_std, settings.use_expln)
        return SquashedGaussianActor(encoder, layers, noise, settings.clip_mean)

    def critics(self, actor: Any, count: int, *, outputs: int = 1, **options: Any) -> Critics:
        """`count` critics with `outputs` each, which may share the `actor`'s encoder."""
        settings = self._settings
        settings.require_hidden_layers(self._widths["qf"])
        options = {
            "layer_norm": settings.layer_norm,
            "dropout_rate": settings.dropout_rate,
        } | options
        encoder = None if settings.share_features_extractor else self.encoder()
        inputs = (encoder or actor.encoder).size + self.scale.size
        return Critics(
            encoder, tuple(self._mlp(inputs, "qf", outputs, options) for _ in range(count))
        )

    def assemble(
        self, actor: Any, critics: Critics, *, target_actor: bool = False
    ) -> ActorAndCritics:
        """Add the lagging copies. The actor has one if asked, or if critics read its encoder."""
        lagging = actor if target_actor or critics.encoder is None else None
        return ActorAndCritics(actor, critics, lagging, critics, None, self.scale)

    def _mlp(self, inputs: int, part: str, outputs: int, options: dict[str, Any]) -> MLP:
        shape = (inputs, self._widths[part], outputs, self._settings.activation_fn)
        return MLP(*shape, self.initializer, **options)


def _refuse_unbounded(actions: Layout, agent: str) -> None:
    if actions.options:
        others = (
            "PPO or A2C"
            if len(actions.options) > 1 or actions.is_nested
            else "DQN, Rainbow, PPO or A2C"
        )
        raise SpaceError(f"{agent} needs Box actions, not {actions.space}. Use {others}.")
    for leaf in actions.leaves:
        if not is_bounded(leaf.low, leaf.high).all():
            raise SpaceError(
                f"{agent} squashes actions into their bounds, but {leaf.label} is unbounded. Give "
                "the Box finite bounds (gymnasium.wrappers.TransformAction), or use PPO or A2C."
            )
