"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each rollout."""

from typing import Any

from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray

from rollwright.learners.actor_critic import ActorCriticLearner
from rollwright.learners.base import Update
from rollwright.learners.optimizer import Metrics
from rollwright.maths.returns import standardize
from rollwright.networks import ActorCritic
from rollwright.settings.a2c import A2CSettings
from rollwright.transition import Transition


class A2C(A2CSettings, ActorCriticLearner):
    """The state is the optimiser's."""

    @property
    def usual_optimizer(self) -> tuple[str, float]:
        return ("rmsprop", self.rms_prop_eps) if self.uses_rms_prop else super().usual_optimizer

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritic, Any]:
        networks = self.build(observation_space, action_space, key)
        return networks, self.descent(networks).initial_state()

    def update(
        self,
        networks: ActorCritic,
        state: Any,
        rollout: Transition,
        key: PRNGKeyArray,
        progress: Array,
    ) -> Update:
        old = self.assess(networks, rollout)
        advantage = standardize(old.advantage) if self.normalize_advantage else old.advantage

        def loss(networks: ActorCritic, batch: Transition) -> tuple[Array, Metrics]:
            policy, value = networks.evaluate(batch)
            policy_loss = -(advantage * networks.log_prob(policy, batch.action)).mean()
            value_loss = ((value - old.target) ** 2).mean()
            total, metrics = self.total_loss(
                networks, batch, old, policy=policy, policy_loss=policy_loss, value_loss=value_loss
            )
            return total, {**metrics, "policy_loss": policy_loss}

        networks, state, metrics = self.descent(networks).once(loss, state, rollout)
        return Update(networks, state, metrics | self.diagnostics(old))
