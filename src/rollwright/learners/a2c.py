"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each rollout."""

from typing import Any, ClassVar

from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Transition, Update
from rollwright.learners import ActorCriticLearner, Estimates, Metrics, step
from rollwright.maths import standardize
from rollwright.networks import ActorCritic, with_dropout
from rollwright.settings.a2c import A2CSettings


class A2C(A2CSettings, ActorCriticLearner):
    """The policy gradient, with the learned value as its baseline."""

    rollouts_per_log_row: ClassVar[int] = 100
    """The default `log_interval`."""

    @property
    def default_optimizer(self) -> tuple[str, float]:
        return ("rmsprop", self.rms_prop_eps) if self.uses_rms_prop else super().default_optimizer

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritic, Any]:
        networks = self.build_networks(observation_space, action_space, key)
        return networks, self.optimizer(networks).initial_state()

    @step.loss()
    def policy_loss(
        self, log_probs: Float[Array, "time envs"], advantages: Float[Array, "time envs"]
    ) -> tuple[Array, Metrics]:
        """−A log π(a|s)."""
        return -(advantages * log_probs).mean(), {}

    @step.loss()
    def value_loss(
        self, values: Float[Array, "time envs"], old: Estimates
    ) -> tuple[Array, Metrics]:
        """(V(s) − R)²."""
        return ((values - old.target) ** 2).mean(), {}

    def update(
        self, networks: ActorCritic, state: Any, rollout: Transition, key: Array, progress: Array
    ) -> Update:
        old = self.estimate(networks, rollout)
        advantages = standardize(old.advantage) if self.normalize_advantage else old.advantage

        def loss(networks: ActorCritic, batch: Transition) -> tuple[Array, Metrics, ActorCritic]:
            (policy, values), tracked = self.evaluate_for_loss(with_dropout(networks, key), batch)
            log_probs = networks.log_prob(policy, batch.action)
            policy_loss, of_policy = self.policy_loss(log_probs, advantages)
            value_loss, of_value = self.value_loss(values, old)
            total, metrics = self.total_loss(
                networks, batch, old, policy=policy, policy_loss=policy_loss, value_loss=value_loss
            )
            return total, {**of_policy, **of_value, **metrics, "policy_loss": policy_loss}, tracked

        networks, state, metrics = self.optimizer(networks).once(loss, state, rollout)
        return Update(networks, state, metrics | self.diagnostics(old))
