"""Networks of action values: DQN's, with Rainbow's switches, and OffPAC's, beside a policy."""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.maths.layout import Layout
from rollwright.maths.projections import Support
from rollwright.maths.randomness import branch
from rollwright.networks.action_scale import ActionScale
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.encoders import build_encoder
from rollwright.networks.layers import (
    Activation,
    Dense,
    HiddenLayers,
    Initializer,
    Step,
    as_step,
    in_turn,
)
from rollwright.networks.memory import AnyEncoder, RecurrentEncoder
from rollwright.networks.normalization import Dropout, LayerNorm
from rollwright.settings.networks import POLICIES, NetworkSettings, QNetworkSettings


class QHead(eqx.Module):
    """At most one hidden layer, and an output. With `scales`, noisy (Fortunato et al. 2018)."""

    layers: tuple[Dense, ...]
    scales: tuple[Dense, ...] | None
    dropout: Dropout | None
    layer_norm: LayerNorm | None
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: list[int],
        settings: QNetworkSettings,
        noise: float | None,
        initializer: Initializer,
    ) -> None:
        def scale(inputs: int, outputs: int) -> Dense:
            weight: Any = np.full((inputs, outputs), (noise or 0) / math.sqrt(inputs), np.float32)
            return Dense(weight, weight[0].copy())

        shapes = list(itertools.pairwise(sizes))
        self.layers = tuple(itertools.starmap(initializer.dense, shapes))
        self.scales = None if noise is None else tuple(itertools.starmap(scale, shapes))
        self.dropout = Dropout(settings.dropout_rate) if settings.dropout_rate else None
        self.layer_norm = LayerNorm(sizes[1]) if settings.layer_norm else None
        self.activation = settings.activation_fn

    @property
    def noise_size(self) -> int:
        """How many draws one pass takes: one for each input and output of each layer."""
        return sum(sum(scale.weight.shape) for scale in self.scales or ())

    def __call__(self, features: Array, noise: Float[Array, " noise"] | None) -> Array:
        layers: list[Step] = list(self.layers)
        for index, scale in enumerate(self.scales or ()):
            if noise is not None:
                before, after, noise = jnp.split(noise, np.cumsum(scale.weight.shape))
                layers[index] = partial(_noisy, self.layers[index], scale, before, after)
        *hidden, output = layers
        between = filter(None, (self.dropout, self.layer_norm, as_step(self.activation)))
        return in_turn(features, *hidden, *(between if hidden else ()), output)


def _noisy(layer: Dense, scale: Dense, before: Array, after: Array, inputs: Array) -> Array:
    return layer(inputs) + scale(inputs * before) * after


class QNetwork(eqx.Module):
    """encoder → hidden layers → a stream of action values, or of advantages and a value.

    Every method takes observations with any leading axes. Without a key, there is no noise.
    Each action has a logit for each atom of the `support`; or else `n_outputs` values, such as
    quantiles, whose mean is its value. `noisy_std` makes the streams' layers noisy.
    """

    encoder: AnyEncoder
    body: HiddenLayers
    stream: QHead
    value_stream: QHead | None
    support: Support | None
    n_outputs: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: spaces.Discrete[Any],
        *,
        key: PRNGKeyArray,
        policy: str = "MlpPolicy",
        policy_kwargs: Any = None,
        dueling: bool = False,
        support: Support | None = None,
        n_outputs: int = 1,
        noisy_std: float | None = None,
    ) -> None:
        settings, initializer = QNetworkSettings.coerce(policy_kwargs), Initializer.from_key(key)
        widths = settings.net_arch
        if widths is None:
            widths = () if settings.uses_nature_cnn(policy) else (64, 64)
        settings.require_hidden_layers(widths)
        self.encoder = encoder = build_encoder(observation_space, initializer, policy, settings)
        if POLICIES[policy].core is not None:
            scale = ActionScale(Layout(action_space, "action"))
            self.encoder = RecurrentEncoder(
                encoder, scale, scale.size, policy, settings, initializer
            )
        self.body = HiddenLayers(
            self.encoder.size,
            widths[:-1],  # as in the papers, the last hidden layer belongs to the streams
            settings.activation_fn,
            initializer,
            layer_norm=settings.layer_norm,
            dropout_rate=settings.dropout_rate,
        )
        self.support, self.n_outputs = support, n_outputs if support is None else support.size

        def stream(actions: int) -> QHead:
            sizes = [self.body.size, *widths[-1:], actions * self.n_outputs]
            return QHead(sizes, settings, noisy_std, initializer)

        self.stream = stream(int(action_space.n))
        self.value_stream = stream(1) if dueling else None

    def __call__(
        self, observation: Any, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch actions"]:
        """The value of each action."""
        return self.values(self.outputs(observation, key))

    def values(self, outputs: Float[Array, "*batch atoms"]) -> Float[Array, "*batch"]:
        """The expected returns that outputs stand for."""
        if self.support is None:
            return outputs[..., 0] if self.n_outputs == 1 else outputs.mean(-1)
        return self.support.mean(jax.nn.softmax(outputs))

    def outputs(
        self, observation: Any, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch actions atoms"]:
        """Each action's logits over the atoms; or, without a support, its values."""
        features = self.body(self.encoder(observation))
        shape = (*features.shape[:-1], -1, self.n_outputs)
        for_actions, for_value = self._noises(key)
        outputs = self.stream(features, for_actions).reshape(shape)
        if self.value_stream is None:
            return outputs
        value = self.value_stream(features, for_value).reshape(shape)
        return value + outputs - outputs.mean(-2, keepdims=True)

    def last_hidden(self, observation: Any) -> Float[Array, "*batch units"]:
        """What the actions' output layer reads, without noise."""
        stream, features = self.stream, self.body(self.encoder(observation))
        if len(stream.layers) == 1:
            return features
        after = filter(None, (stream.layer_norm, as_step(stream.activation)))
        return in_turn(features, stream.layers[0], *after)

    def _noises(self, key: PRNGKeyArray | None) -> list[Any]:
        if key is None or self.stream.scales is None:
            return [None, None]
        size = sum(stream.noise_size for stream in (self.stream, self.value_stream) if stream)
        normal = jax.random.normal(key, (size,), jnp.float32)
        return jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [self.stream.noise_size])


class QNetworks(eqx.Module):
    """DQN's networks: the one that learns, and its lagging copy."""

    q: QNetwork
    target: QNetwork
    first_action: int = eqx.field(static=True)
    """The `start` of the action space. The networks count actions from 0."""


class PolicyAndQOutputs(NamedTuple):
    """What `PolicyAndQ` gives."""

    logits: Float[Array, "*batch actions"]
    q: Float[Array, "*batch actions"]
    value: Float[Array, "*batch"]
    """From the value head, which is trained only if it is asked for."""


class PolicyAndQ(eqx.Module):
    """PPO's networks, with a head of action values on the critic's side."""

    base: ActorCritic
    q_head: Dense

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: spaces.Discrete[Any],
        *,
        key: PRNGKeyArray,
        policy: str = "MlpPolicy",
        policy_kwargs: Any = None,
    ) -> None:
        settings = NetworkSettings.coerce(policy_kwargs)
        self.base = ActorCritic(
            observation_space, action_space, key=key, policy=policy, policy_kwargs=settings
        )
        initializer = Initializer.from_key(branch(key, 0), orthogonal=settings.ortho_init)
        self.q_head = initializer.dense(self.base.critic.size, int(action_space.n), gain=1.0)

    def __call__(self, observation: Any) -> PolicyAndQOutputs:
        """For any leading axes. Whatever goes unused is never computed."""
        base = self.base
        assert base.head.logits is not None
        (for_actor, for_critic), _ = base.step(observation, None)
        logits, latent = base.head.logits(base.actor(for_actor)), base.critic(for_critic)
        return PolicyAndQOutputs(logits, self.q_head(latent), base.value_head(latent)[..., 0])
