"""Advantage-weighted actor-critic (Nair et al. 2020)."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.learners import (
    Metrics,
    OffPolicyLearner,
    OptimizerStates,
    Phase,
    Prediction,
    critics_at,
    step,
)
from rollwright.maths import branch
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder, with_dropout
from rollwright.settings.awac import AWACSettings


class AWAC(AWACSettings, OffPolicyLearner):
    """Imitate the actions in the replay, weighted by how much better they are than the policy's."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        cloning = Phase("cloning", self.cloning_steps, "clone", data="cloning_data")
        return cloning, Phase("offline", self.offline_steps)

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, OptimizerStates]:
        builder = NetworkBuilder(self, observation_space, action_space, key)
        actor = self.build_actor(builder)
        networks = builder.assemble(actor, self.build_critics(builder, actor))
        states = (self.optimizer(networks, part).initial_state() for part in ("actor", "critics"))
        return networks, OptimizerStates(*states)

    @step.instance(eqx.Module)
    def build_actor(self, builder: NetworkBuilder) -> Any:
        """A fresh actor: a module from observations to a `SquashedGaussian`."""
        return builder.gaussian_actor()

    @step.instance(Critics)
    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        """Fresh critics."""
        return builder.critics(actor, self.policy_kwargs.n_critics or 2)

    # Acting

    @step.array(lambda networks: (networks.scale.size,))
    def choose_action(
        self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray
    ) -> Float[Array, " actions"]:
        """The policy's action, from −1 to 1, before the warm-up and any `action_noise`."""
        policy = networks.actor(situation.observation)
        return policy.mode() if situation.deterministic else policy.sample(key)[0]

    def act(self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray) -> Decision:
        action = self.choose_action(networks, situation, key)
        return networks.decide(action, situation, key, self.action_noise)

    def prediction(self, networks: ActorAndCritics, situation: Situation) -> Prediction:
        return Prediction(networks.actor(situation.observation), q=critics_at(networks, situation))

    def initial_memory(self, networks: ActorAndCritics) -> Any:
        return networks.initial_noise(self.action_noise)

    def outside_training(self) -> Self:
        return self.replace(action_noise=None)

    # The target and the losses

    @step.array(lambda values: values.shape[1:])
    def combine_critics(self, values: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """One value from those of all critics, for the target and the advantages: the least."""
        return values.min(0)

    @step.per_row
    def critic_target(self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray) -> Array:
        """y = r + γ Q̄(s′, a′), with a′ drawn from π."""
        action, _ = networks.actor(batch.next_observation).sample(key)
        value = self.combine_critics(networks.target_q(batch.next_observation, action))
        return batch.reward + batch.discount * value

    @step.critic_loss
    def critic_loss(
        self, networks: ActorAndCritics, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """(Q(s, a) − y)², summed over the critics."""
        q = networks.q(batch.observation, networks.scale.to_unit(batch.action))
        loss = (batch.weight * (q - target) ** 2).mean(-1).sum()
        return loss, {"errors": jnp.abs(q - target).mean(0), "mean_q": q.mean()}

    @step.per_row
    def compute_advantages(
        self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, " batch"]:
        """A = Q(s, a) − Q(s, π(s))."""
        policy = networks.actor(batch.observation)
        own = policy.sample(key)[0] if self.sampled_baseline else policy.mode()
        taken, baseline = (
            self.combine_critics(networks.q(batch.observation, action))
            for action in (networks.scale.to_unit(batch.action), own)
        )
        return taken - baseline

    @step.array(lambda advantages: advantages.shape)
    def advantage_weights(self, advantages: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """w ∝ exp(A/λ), with a mean of 1."""
        return len(advantages) * jax.nn.softmax(advantages / self.awac_lambda)

    @step.loss()
    def actor_loss(
        self, networks: ActorAndCritics, batch: Batch, weights: Float[Array, " batch"]
    ) -> tuple[Array, Metrics]:
        """−w log π(a|s). In the cloning phase, w is 1."""
        log_prob = networks.actor(batch.observation).log_prob(networks.scale.to_unit(batch.action))
        return -(weights * log_prob).mean(), {}

    @step.same_networks
    def update_targets(self, networks: ActorAndCritics, tau: ArrayLike) -> ActorAndCritics:
        """Q̄ ← (1 − τ)Q̄ + τQ."""
        return networks.with_targets_moved(tau)

    # The updates

    def clone(
        self,
        networks: ActorAndCritics,
        state: OptimizerStates,
        batch: Batch,
        key: Array,
        progress: Array,
    ) -> Update:
        """One step of behaviour cloning."""
        return self._imitate(networks, state, batch, jnp.ones_like(batch.reward), key)

    def update(
        self,
        networks: ActorAndCritics,
        state: OptimizerStates,
        batch: Batch,
        key: Array,
        progress: Array,
    ) -> Update:
        networks, state, of_critics = self.update_critics(networks, state, batch, key)
        actor_key = branch(key, 0)
        advantages = self.compute_advantages(networks, batch, actor_key)
        weights = self.advantage_weights(advantages)
        networks, state, of_actor = self._imitate(networks, state, batch, weights, actor_key)
        metrics = {
            **of_critics,
            **of_actor,
            "advantage": advantages.mean(),
            "max_weight": weights.max(),
        }
        return Update(self.update_targets(networks, self.tau), state, metrics)

    def update_critics(
        self, networks: ActorAndCritics, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """One gradient step of the critics."""
        target, key = self.critic_target(with_dropout(networks, key), batch, key), branch(key, 1)

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            return self.critic_loss(networks, batch, target, key)

        networks, critics, metrics = self.descend(
            networks, "critics", loss, state.critics, batch, key, name="critic_loss"
        )
        return Update(networks, state._replace(critics=critics), metrics)

    def _imitate(
        self,
        networks: ActorAndCritics,
        state: OptimizerStates,
        batch: Batch,
        weights: Array,
        key: Array,
    ) -> Update:
        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            return self.actor_loss(networks, batch, weights)

        networks, actor, metrics = self.descend(
            networks, "actor", loss, state.actor, batch, key, name="actor_loss"
        )
        return Update(networks, state._replace(actor=actor), metrics)
