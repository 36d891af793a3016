"""Behaviour cloning: the maximum likelihood of the demonstrated actions."""

from typing import Any, ClassVar

import equinox as eqx
import jax
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.errors import SettingError
from rollwright.learners import Metrics, OffPolicyLearner, Phase, Prediction, step
from rollwright.networks import StochasticActor
from rollwright.settings.bc import BCSettings


class BCNetworks(eqx.Module):
    """There is no critic."""

    actor: StochasticActor


class BC(BCSettings, OffPolicyLearner):
    """Imitate the demonstrations. Its own steps show how well it plays, and are not stored."""

    stores_steps: ClassVar[bool] = False

    def validate(self) -> None:
        super().validate()
        parts: Any = self.replay
        if not parts.in_order:
            raise SettingError(
                f"BC learns from its demonstrations alone and keeps them all, so it has no use for "
                f"{type(parts.keeper).__name__}."
            )

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (Phase("offline", self.offline_steps),)

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[BCNetworks, Any]:
        networks = BCNetworks(self.build_network(observation_space, action_space, key))
        return networks, self.optimizer(networks, "actor").initial_state()

    @step.instance(StochasticActor)
    def build_network(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> StochasticActor:
        """A fresh policy."""
        options: Any = {"policy": self.policy, "policy_kwargs": self.policy_kwargs}
        return StochasticActor(observation_space, action_space, key=key, **options)

    def act(self, networks: BCNetworks, situation: Situation, key: PRNGKeyArray) -> Decision:
        policy = networks.actor(situation.observation, situation.action_mask)
        action = policy.mode() if situation.deterministic else policy.sample(key)
        return Decision(networks.actor.head.unflatten(action))

    def prediction(self, networks: BCNetworks, situation: Situation) -> Prediction:
        return Prediction(networks.actor(situation.observation, situation.action_mask))

    @step.loss(errors=lambda batch: batch.reward.shape)
    def actor_loss(self, networks: BCNetworks, batch: Batch) -> tuple[Array, Metrics]:
        """−log π(a|s). The less likely an action is, the higher is its priority."""
        policy = networks.actor(batch.observation, batch.extras.get("action_mask"))
        losses = -policy.log_prob(networks.actor.head.flatten(batch.action))
        metrics = {"errors": jax.nn.softplus(losses), "entropy": policy.entropy().mean()}
        return (batch.weight * losses).mean(), metrics

    def update(
        self, networks: BCNetworks, state: Any, batch: Batch, key: Array, progress: Array
    ) -> Update:
        def loss(networks: BCNetworks) -> tuple[Array, Metrics]:
            return self.actor_loss(networks, batch)

        return Update(*self.descend(networks, "actor", loss, state, batch, key, name="actor_loss"))
