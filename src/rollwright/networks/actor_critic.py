"""The policy and value networks of the on-policy learners."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.maths.distributions import FlatAction, Joint
from rollwright.maths.layout import Spaces
from rollwright.networks.encoders import Encoder, build_encoder
from rollwright.networks.heads import ActionHead, StateDependentNoise
from rollwright.networks.layers import Dense, HiddenLayers, Initializer, in_turn
from rollwright.networks.recurrent import RecurrentCore
from rollwright.settings.networks import POLICIES, NetworkSettings

Features = tuple[Array, Array]
"""What the actor's and the critic's last layers read."""


class ActorCritic(eqx.Module):
    """encoder → shared layers → recurrent cores → actor and critic layers → heads.

    Every method takes observations with any leading axes, unless it says otherwise.
    """

    encoder: Encoder
    """From observations to a vector of features."""
    critic_encoder: Encoder | None
    shared: HiddenLayers
    actor_core: RecurrentCore | None
    critic_core: RecurrentCore | Dense | None
    actor: HiddenLayers
    critic: HiddenLayers
    head: ActionHead
    value_head: Dense

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        key: PRNGKeyArray,
        policy: str = "MlpPolicy",
        policy_kwargs: Any = None,
        use_sde: bool = False,
    ) -> None:
        spaces = Spaces.of(observation_space, action_space)
        settings, kind = NetworkSettings.coerce(policy_kwargs), POLICIES[policy]
        initializer = Initializer.from_key(key, orthogonal=settings.ortho_init)
        usual = () if settings.uses_nature_cnn(policy) else (64, 64)
        widths = settings.net_arch or dict.fromkeys(("pi", "vf"), usual)
        settings.require_hidden_layers([width for part in widths.values() for width in part])

        def encoder(hidden: tuple[str, ...] = ()) -> Encoder:
            seen = spaces.observation.without(hidden).space
            return build_encoder(seen, initializer, policy, settings)

        def hidden(inputs: int, widths: tuple[int, ...]) -> HiddenLayers:
            return HiddenLayers(
                inputs, widths, settings.activation_fn, initializer, layer_norm=settings.layer_norm
            )

        self.encoder = encoder(settings.critic_only)
        self.critic_encoder = None if settings.share_features_extractor else encoder()
        self.shared = hidden(self.encoder.size, settings.shared_layers)
        size, critic_size = self.shared.size, (self.critic_encoder or self.shared).size
        self.actor_core = self.critic_core = None
        if kind.core is not None:
            shape = (settings.lstm_hidden_size, settings.n_lstm_layers, initializer)
            self.actor_core = RecurrentCore(kind.core, size, *shape)
            if settings.enable_critic_lstm:
                self.critic_core = RecurrentCore(kind.core, critic_size, *shape)
            elif not settings.shared_lstm:
                self.critic_core = initializer.dense(critic_size, shape[0], gain=1.0)
            size = critic_size = settings.lstm_hidden_size
        self.actor, self.critic = hidden(size, widths["pi"]), hidden(critic_size, widths["vf"])
        self.head = ActionHead(
            self.actor.size, spaces.action, settings, initializer, use_sde=use_sde
        )
        self.value_head = initializer.dense(self.critic.size, 1, gain=1.0)

    @property
    def memory_size(self) -> int:
        """The length of the memory vector; 0 for a feed-forward policy."""
        cores = (self.actor_core, self.critic_core)
        return sum(core.memory_size for core in cores if isinstance(core, RecurrentCore))

    def halves(self) -> tuple[Any, Any]:
        """The arrays that the policy depends on, and all else. `equinox.combine` joins them."""
        is_of_actor = jax.tree.map(eqx.is_inexact_array, self)

        def of_critic(whole: Any) -> tuple[Any, ...]:
            parts = whole.critic_encoder, whole.critic_core, whole.critic, whole.value_head
            return tuple(part for part in parts if part is not None)

        return eqx.partition(self, eqx.tree_at(of_critic, is_of_actor, replace_fn=lambda _: False))

    def distribution(self, observation: Any, action_mask: Array | None = None) -> Joint:
        """The policy of a feed-forward network."""
        return self.heads(self.step(observation, None)[0], action_mask)[0]

    def value(self, observation: Any) -> Float[Array, "*batch"]:
        """The value under a feed-forward network."""
        return self.heads(self.step(observation, None)[0], None)[1]

    def log_prob(self, distribution: Joint, action: Any) -> Float[Array, "*batch"]:
        """The joint log-probability of an action that is nested like its space."""
        return distribution.log_prob(self.head.flatten(action))

    def evaluate(self, batch: Any) -> tuple[Joint, Float[Array, "*batch"]]:
        """The policy and the values on a batch of transitions, under its masks.

        For a recurrent network the axes are time, then sequences.
        """
        if self.actor_core is None:
            features = self._encode(batch.observation)
        else:
            features = self._unroll(batch.observation, batch.extras["memory"][0], batch.ended)
        return self.heads(features, batch.extras.get("action_mask"))

    def step(self, observation: Any, memory: Array | None) -> tuple[Features, Array | None]:
        """The features of an observation, and the memory after it."""
        for_actor, for_critic = self._encode(observation)
        if self.actor_core is None:
            return (for_actor, for_critic), None
        if memory is None:
            raise SettingError(
                "A recurrent network needs its memory: use networks.evaluate(batch)."
            )
        actor_memory, critic_memory = jnp.split(memory, [self.actor_core.memory_size], -1)
        for_actor, actor_memory = self.actor_core.step(for_actor, actor_memory)
        if isinstance(self.critic_core, RecurrentCore):
            for_critic, critic_memory = self.critic_core.step(for_critic, critic_memory)
        else:
            for_critic = self._without_own_core(for_actor, for_critic)
        return (for_actor, for_critic), jnp.concatenate([actor_memory, critic_memory], -1)

    def heads(self, features: Features, mask: Array | None) -> tuple[Joint, Array]:
        """The policy and the value."""
        for_actor, for_critic = features
        value = in_turn(for_critic, self.critic, self.value_head)[..., 0]
        return self.head(self.actor(for_actor), mask), value

    def explore(self, features: Features, key: PRNGKeyArray) -> FlatAction:
        """One gSDE action, under the noise map that `key` picks."""
        assert isinstance(self.head.noise, StateDependentNoise)
        assert self.head.mean is not None
        latent = self.actor(features[0])
        mean = self.head.mean(latent)
        return FlatAction(mean + self.head.noise.draw(latent, key, len(mean)), None)

    def _encode(self, observation: Any) -> Features:
        features = self.shared(self.encoder(observation))
        if self.critic_encoder is None:
            return features, features
        return features, self.critic_encoder(observation)

    def _unroll(self, observation: Any, memory: Array, ended: Bool[Array, "time n"]) -> Features:
        assert self.actor_core is not None
        for_actor, for_critic = self._encode(observation)
        actor_memory, critic_memory = jnp.split(memory, [self.actor_core.memory_size], -1)
        for_actor = self.actor_core.unroll(for_actor, actor_memory, ended)
        if isinstance(self.critic_core, RecurrentCore):
            return for_actor, self.critic_core.unroll(for_critic, critic_memory, ended)
        return for_actor, self._without_own_core(for_actor, for_critic)

    def _without_own_core(self, actor_output: Array, features: Array) -> Array:
        if isinstance(self.critic_core, Dense):
            return self.critic_core(features)
        return jax.lax.stop_gradient(actor_output)  # as in sb3-contrib, only the actor trains it
