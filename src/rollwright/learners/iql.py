"""Implicit Q-learning (Kostrikov, Nair and Levine 2022)."""

from typing import Any

import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Batch, Situation, Update
from rollwright.learners import AWAC, Metrics, OptimizerStates, Prediction, step
from rollwright.maths import branch
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder
from rollwright.settings.iql import IQLSettings


class IQLNetworks(ActorAndCritics):
    """With a value network, which has no lagging copy."""

    value: Critics

    def v(self, observation: Any) -> Float[Array, "*batch"]:
        """V(s)."""
        return self.value(observation, None, self.actor)[0, ..., 0]


class IQL(IQLSettings, AWAC):
    """AWAC that never asks a critic about an action outside the data.

    V is an upper expectile of Q over the data's actions, and stands in for their maximum.
    """

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[IQLNetworks, OptimizerStates]:
        plain, state = super().init(observation_space, action_space, key)
        builder = NetworkBuilder(self, observation_space, action_space, branch(key, 0))
        networks = IQLNetworks(**vars(plain), value=builder.critics(plain.actor, 1, of_state=True))
        of_value = self.optimizer(networks, "value").initial_state()
        return networks, state._replace(critics=(state.critics, of_value))

    def prediction(self, networks: Any, situation: Situation) -> Prediction:
        said = super().prediction(networks, situation)
        return said._replace(value=networks.v(situation.observation))

    def compute_advantages(self, networks: Any, batch: Batch, key: PRNGKeyArray) -> Array:
        """u = Q̄(s, a) − V(s)."""
        q = networks.target_q(batch.observation, networks.scale.to_unit(batch.action))
        return self.combine_critics(q) - networks.v(batch.observation)

    @step.loss()
    def value_loss(
        self, networks: IQLNetworks, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """u², times τ above zero and 1 − τ below."""
        advantages = self.compute_advantages(networks, batch, key)
        weights = jnp.where(advantages < 0, 1 - self.expectile, self.expectile)
        return (batch.weight * weights * advantages**2).mean(), {}

    def critic_target(self, networks: Any, batch: Batch, key: PRNGKeyArray) -> Array:
        """y = r + γV(s′)."""
        return batch.reward + batch.discount * networks.v(batch.next_observation)

    def advantage_weights(self, advantages: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """w = exp(βu), up to `max_weight`."""
        return jnp.minimum(jnp.exp(self.beta * advantages), self.max_weight)

    def update_critics(
        self, networks: Any, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """One gradient step of V, and then one of the critics."""
        (of_critics, of_value), own_key = state.critics, branch(key, 2)

        def loss(networks: IQLNetworks) -> tuple[Array, Metrics]:
            return self.value_loss(networks, batch, own_key)

        networks, of_value, metrics = self.descend(
            networks, "value", loss, of_value, batch, own_key, name="value_loss"
        )
        inner = state._replace(critics=of_critics)
        networks, inner, reported = super().update_critics(networks, inner, batch, key)
        state = state._replace(critics=(inner.critics, of_value))
        return Update(networks, state, {**metrics, **reported})
