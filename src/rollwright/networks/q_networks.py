"""Networks of action values: DQN's, with Rainbow's switches, and OffPAC's, beside a policy."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.maths.layout import Spaces
from rollwright.maths.projections import Support
from rollwright.maths.randomness import branch, numpy_generator
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.encoders import Encoder, build_encoder
from rollwright.networks.layers import Activation, Dense, Initializer, Stack, activate
from rollwright.settings.networks import POLICIES, NetworkSettings, QNetworkSettings


class Stream(eqx.Module):
    """Dense layers, the last one linear. With `scales` they are noisy (Fortunato et al. 2018)."""

    layers: tuple[Dense, ...]
    scales: tuple[Dense, ...] | None
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: list[int],
        activation: Activation,
        noise: float | None,
        initializer: Initializer,
    ) -> None:
        def scale(inputs: int, outputs: int) -> Dense:
            weight: Any = np.full((inputs, outputs), (noise or 0) / math.sqrt(inputs), np.float32)
            return Dense(weight, weight[0].copy())

        shapes = list(itertools.pairwise(sizes))
        self.layers = tuple(itertools.starmap(initializer.dense, shapes))
        self.scales = None if noise is None else tuple(itertools.starmap(scale, shapes))
        self.activation = activation

    @property
    def noise_size(self) -> int:
        """How many draws one pass takes: one for each input and output of each layer."""
        return sum(sum(scale.weight.shape) for scale in self.scales or ())

    def __call__(self, features: Array, noise: Float[Array, " noise"] | None) -> Array:
        for index, layer in enumerate(self.layers):
            inputs = activate(self.activation, features) if index else features
            features = layer(inputs)
            if self.scales is not None and noise is not None:
                before, after, noise = jnp.split(noise, np.cumsum(layer.weight.shape))
                features += self.scales[index](inputs * before) * after
        return features


class QNetwork(eqx.Module):
    """encoder → hidden layers → a stream of action values, or of advantages and a value.

    Every method takes observations with any leading axes. Without a key, there is no noise.
    """

    encoder: Encoder
    body: Stack
    stream: Stream
    value_stream: Stream | None
    support: Support | None

    def __init__(
        self,
        spaces: Spaces,
        policy: str,
        settings: QNetworkSettings,
        initializer: Initializer,
        *,
        dueling: bool,
        support: Support | None,
        noise: float | None,
    ) -> None:
        widths = settings.net_arch
        if widths is None:
            widths = () if settings.uses_nature_cnn(policy) else (64, 64)
        self.encoder = build_encoder(
            spaces.observation, POLICIES[policy].encoder, settings, initializer
        )
        # As in the papers, the last hidden layer belongs to the streams.
        self.body = Stack(self.encoder.size, widths[:-1], settings.activation_fn, initializer)
        atoms, self.support = 1 if support is None else support.size, support

        def stream(outputs: int) -> Stream:
            sizes = [self.body.size, *widths[-1:], outputs * atoms]
            return Stream(sizes, settings.activation_fn, noise, initializer)

        self.stream = stream(spaces.action.options[0])
        self.value_stream = stream(1) if dueling else None

    def __call__(
        self, observation: Any, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch actions"]:
        """The value of each action."""
        return self.values(self.outputs(observation, key))

    def values(self, outputs: Float[Array, "*batch atoms"]) -> Float[Array, "*batch"]:
        """The expected returns that outputs stand for."""
        if self.support is None:
            return outputs[..., 0]
        return self.support.mean(jax.nn.softmax(outputs))

    def outputs(
        self, observation: Any, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch actions atoms"]:
        """Each action's logits over the atoms; or, without a support, its one value."""
        features = self.body(self.encoder(observation))
        shape = (*features.shape[:-1], -1, 1 if self.support is None else self.support.size)
        for_actions, for_value = self._noises(key)
        outputs = self.stream(features, for_actions).reshape(shape)
        if self.value_stream is None:
            return outputs
        value = self.value_stream(features, for_value).reshape(shape)
        return value + outputs - outputs.mean(-2, keepdims=True)

    def _noises(self, key: PRNGKeyArray | None) -> list[Any]:
        if key is None or self.stream.scales is None:
            return [None, None]
        size = sum(stream.noise_size for stream in (self.stream, self.value_stream) if stream)
        normal = jax.random.normal(key, (size,), jnp.float32)
        return jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [self.stream.noise_size])


class Estimates(NamedTuple):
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
        observation_space: Any,
        action_space: Any,
        policy: str,
        settings: NetworkSettings,
        key: PRNGKeyArray,
    ) -> None:
        self.base = ActorCritic(
            observation_space, action_space, key=key, policy=policy, policy_kwargs=settings
        )
        initializer = Initializer(numpy_generator(branch(key, 0)), settings.ortho_init)
        self.q_head = initializer.dense(self.base.critic.size, int(action_space.n), gain=1.0)

    def __call__(self, observation: Any) -> Estimates:
        """For any leading axes. Whatever goes unused is never computed."""
        base = self.base
        assert base.head.logits is not None
        (for_actor, for_critic), _ = base.step(observation, None)
        logits, latent = base.head.logits(base.actor(for_actor)), base.critic(for_critic)
        return Estimates(logits, self.q_head(latent), base.value_head(latent)[..., 0])
