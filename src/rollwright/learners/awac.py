"""Advantage-weighted actor-critic (Nair et al. 2020)."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.learners.base import Phase, Update
from rollwright.learners.continuous import ContinuousLearner, Optimizers
from rollwright.learners.optimizer import Metrics
from rollwright.maths.randomness import branch
from rollwright.networks.continuous import ActorCritics, SquashedActor, UnitAction
from rollwright.networks.encoders import Encoder
from rollwright.networks.layers import Initializer
from rollwright.settings.awac import AWACSettings
from rollwright.settings.networks import SquashedNetworkSettings
from rollwright.transition import Batch, Situation


class AWAC(AWACSettings, ContinuousLearner):
    """Imitate the actions in the replay, weighted by how much better they are than the policy's."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        return Phase("cloning", self.cloning_steps, "clone"), Phase("offline", self.offline_steps)

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritics, Optimizers]:
        return self.build(observation_space, action_space, key)

    def build_actor(
        self, encoder: Encoder, widths: tuple[int, ...], actions: int, initializer: Initializer
    ) -> SquashedActor:
        settings = SquashedNetworkSettings(activation_fn=self.policy_kwargs.activation_fn)
        return SquashedActor(encoder, widths, actions, settings, initializer, use_sde=False)

    def propose(
        self, networks: ActorCritics, situation: Situation, key: PRNGKeyArray
    ) -> UnitAction:
        policy = networks.actor(situation.observation)
        return policy.mode() if situation.deterministic else policy.sample(key)[0]

    def clone(
        self, networks: ActorCritics, state: Optimizers, batch: Batch, key: Array, progress: Array
    ) -> Update:
        """One step of behaviour cloning."""
        return self.imitate(networks, state, batch, jnp.ones_like(batch.reward))

    def update(
        self, networks: ActorCritics, state: Optimizers, batch: Batch, key: Array, progress: Array
    ) -> Update:
        next_action, _ = networks.actor(batch.next_observation).sample(key)
        next_value = networks.target_q(batch.next_observation, next_action).min(0)
        networks, critics, of_critics = self.regress_critics(
            networks, state.critics, batch, next_value
        )

        policy = networks.actor(batch.observation)
        own = policy.sample(branch(key, 0))[0] if self.sampled_baseline else policy.mode()
        taken, baseline = (
            networks.q(batch.observation, action).min(0)
            for action in (networks.scale.to_unit(batch.action), own)
        )
        weights = len(taken) * jax.nn.softmax((taken - baseline) / self.awac_lambda)
        networks, state, of_actor = self.imitate(
            networks, state._replace(critics=critics), batch, weights
        )
        metrics = {"advantage": (taken - baseline).mean(), "max_weight": weights.max()}
        return Update(self.follow(networks, self.tau), state, {**of_critics, **of_actor, **metrics})

    def imitate(
        self, networks: ActorCritics, state: Optimizers, batch: Batch, weights: Float[Array, " b"]
    ) -> Update:
        """One step up the weighted likelihood of the batch's actions."""
        action = networks.scale.to_unit(batch.action)

        def loss(networks: ActorCritics) -> tuple[Array, Metrics]:
            log_prob = networks.actor(batch.observation).log_prob(action)
            assert log_prob.shape == weights.shape
            value = -(weights * log_prob).mean()
            return value, {"actor_loss": value}

        networks, actor, metrics = self.descend(networks, "actor", loss, state.actor, batch)
        return Update(networks, state._replace(actor=actor), metrics)
