"""TD3 (Fujimoto, van Hoof and Meger 2018), and DDPG (Lillicrap et al. 2016) within it."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray

from rollwright.learners.base import Update
from rollwright.learners.continuous import ContinuousLearner, Optimizers
from rollwright.learners.optimizer import Metrics
from rollwright.maths.trees import when
from rollwright.networks.continuous import MLP, Actor, ActorCritics, UnitAction
from rollwright.networks.encoders import Encoder
from rollwright.networks.layers import Initializer
from rollwright.settings.td3 import DDPGSettings, TD3Settings
from rollwright.transition import Batch, Situation

_OF_ACTOR = ("actor_loss", "actor_gradient_norm")


class DDPGState(NamedTuple):
    optimizers: Optimizers
    metrics: Metrics
    """Of the actor's latest step."""


class DDPG(DDPGSettings, ContinuousLearner):
    """The critic regresses on r + γ Q̄(s′, π̄(s′)), and the actor climbs Q(s, π(s))."""

    usual_critics: ClassVar[int] = 1
    usual_widths: ClassVar[tuple[int, ...]] = (400, 300)

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritics, DDPGState]:
        networks, optimizers = self.build(observation_space, action_space, key, target_actor=True)
        zero: Any = np.zeros((), np.float32)
        return networks, DDPGState(optimizers, dict.fromkeys(_OF_ACTOR, zero))

    def build_actor(
        self, encoder: Encoder, widths: tuple[int, ...], actions: int, initializer: Initializer
    ) -> Actor:
        activation = self.policy_kwargs.activation_fn
        return Actor(encoder, MLP(encoder.size, widths, actions, activation, initializer))

    def propose(
        self, networks: ActorCritics, situation: Situation, key: PRNGKeyArray
    ) -> UnitAction:
        return networks.actor(situation.observation)

    def update(
        self, networks: ActorCritics, state: DDPGState, batch: Batch, key: Array, progress: Array
    ) -> Update:
        action = self.smoothed(networks.target_actor(batch.next_observation), key)
        next_value = networks.target_q(batch.next_observation, action).min(0)
        networks, optimizer, metrics = self.regress_critics(
            networks, state.optimizers.critics, batch, next_value
        )
        state = state._replace(optimizers=state.optimizers._replace(critics=optimizer))
        networks, state = self.improve_actor(networks, state, batch)
        # A fault is reported once. Kept, it would stop the run again after its cause was gone.
        kept = state._replace(metrics=jax.tree.map(jnp.nan_to_num, state.metrics))
        return Update(networks, kept, metrics | state.metrics)

    def smoothed(self, action: UnitAction, key: PRNGKeyArray) -> UnitAction:
        """The action that the target is judged at."""
        return action

    def improve_actor(
        self, networks: ActorCritics, state: DDPGState, batch: Batch
    ) -> tuple[ActorCritics, DDPGState]:
        """One step up the first critic; then both targets follow."""

        def loss(networks: ActorCritics) -> tuple[Array, Metrics]:
            first = eqx.tree_at(lambda n: n.critics.heads, networks, networks.critics.heads[:1])
            value = -first.q(batch.observation, networks.actor(batch.observation)).mean()
            return value, {"actor_loss": value}

        networks, optimizer, metrics = self.descend(
            networks, "actor", loss, state.optimizers.actor, batch
        )
        return self.follow(networks, self.tau), DDPGState(
            state.optimizers._replace(actor=optimizer), {name: metrics[name] for name in _OF_ACTOR}
        )


class TD3(TD3Settings, DDPG):
    """DDPG with the lesser of two critics, a noisy target action, and a delayed actor."""

    usual_critics: ClassVar[int] = 2

    def smoothed(self, action: UnitAction, key: PRNGKeyArray) -> UnitAction:
        noise = self.target_policy_noise * jax.random.normal(key, action.shape, jnp.float32)
        bound = self.target_noise_clip
        return jnp.clip(action + jnp.clip(noise, -bound, bound), -1, 1)

    def improve_actor(
        self, networks: ActorCritics, state: DDPGState, batch: Batch
    ) -> tuple[ActorCritics, DDPGState]:
        phase, improve = (state.optimizers.phase + 1) % self.policy_delay, super().improve_actor
        state = state._replace(optimizers=state.optimizers._replace(phase=phase))
        return when(phase == 0, lambda both: improve(*both, batch), (networks, state))
