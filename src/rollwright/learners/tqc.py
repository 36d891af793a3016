"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import Any, ClassVar

import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Batch
from rollwright.learners import SAC, Metrics, OptimizerStates, step
from rollwright.maths import lowest, quantile_huber
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder
from rollwright.settings.tqc import TQCSettings


class QuantileNetworks(ActorAndCritics):
    """The critics give quantiles of the return, whose mean is Q."""

    def q(self, observation: Any, action: Array) -> Float[Array, "critics *batch"]:
        return self.critics(observation, action, self.actor).mean(-1)

    def target_q(self, observation: Any, action: Array) -> Float[Array, "critics *batch"]:
        return self.target_critics(observation, action, self.lagging_actor).mean(-1)


def _target_shape(self: "TQC", networks: ActorAndCritics, batch: Batch) -> tuple[int, int]:
    return len(batch.reward), self.quantiles_kept(networks)


class TQC(TQCSettings, SAC):
    """SAC that curbs overestimation by dropping the highest quantiles of its targets."""

    takes_discrete: ClassVar[bool] = False

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[QuantileNetworks, OptimizerStates]:
        networks, state = super().init(observation_space, action_space, key)
        return QuantileNetworks(**vars(networks)), state

    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        settings = self.policy_kwargs
        return builder.critics(actor, settings.n_critics or 2, outputs=settings.n_quantiles)

    def quantiles_kept(self, networks: ActorAndCritics) -> int:
        """Of all the critics together."""
        each = self.policy_kwargs.n_quantiles - self.top_quantiles_to_drop_per_net
        return len(networks.critics.heads) * each

    def combine_critics(self, values: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """For the actor alone, and with nothing dropped: the mean."""
        return values.mean(0)

    @step.array(_target_shape)
    def critic_target(
        self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, "batch kept"]:
        """yⱼ = r + γ(zⱼ − η log π(a′|s′)), for the lowest zⱼ of all the critics' quantiles."""
        action, log_prob = networks.actor(batch.next_observation).sample(key)
        quantiles = networks.target_critics(batch.next_observation, action, networks.lagging_actor)
        kept = lowest(jnp.concatenate(list(quantiles), -1), self.quantiles_kept(networks))
        soft = kept - (self.temperature(networks) * log_prob)[:, None]
        return batch.reward[:, None] + batch.discount[:, None] * soft

    def critic_loss(
        self, networks: ActorAndCritics, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """The quantile Huber loss: its mean over critics, quantiles and targets."""
        action = networks.scale.to_unit(batch.action)
        quantiles = networks.critics(batch.observation, action, networks.actor)
        losses = quantile_huber(quantiles, target).mean((0, 2))
        return (batch.weight * losses).mean(), {"errors": losses, "mean_q": quantiles.mean()}
