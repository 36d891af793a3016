"""Quantile regression DQN (Dabney et al. 2018)."""

from typing import Any

from gymnasium import Space, spaces
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Batch
from rollwright.learners import DQN, Metrics, step
from rollwright.maths import quantile_huber
from rollwright.networks import QNetwork, QNetworks
from rollwright.settings.qrdqn import QRDQNSettings


class QRDQN(QRDQNSettings, DQN):
    """DQN that learns quantiles θᵢ of each action's return, and acts on their mean."""

    @property
    def default_optimizer(self) -> tuple[str, float]:
        return "adam", 0.01 / self.batch_size

    def build_network(
        self, observation_space: Space[Any], action_space: spaces.Discrete[Any], key: PRNGKeyArray
    ) -> QNetwork:
        return QNetwork(
            observation_space,
            action_space,
            key=key,
            policy=self.policy,
            policy_kwargs=self.policy_kwargs,
            dueling=self.dueling,
            n_outputs=self.policy_kwargs.n_quantiles,
            noisy_std=self.noisy_std if self.noisy else None,
        )

    @step.array(lambda networks, batch: (len(batch.reward), networks.target.n_outputs))
    def critic_target(
        self, networks: QNetworks, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, "batch quantiles"]:
        """yⱼ = r + γ θ̄ⱼ(s′, a′), where a′ is the best legal action."""
        ahead = self.next_outputs(networks, batch, key)
        return batch.reward[:, None] + batch.discount[:, None] * ahead

    def critic_loss(
        self, networks: QNetworks, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """The quantile Huber loss: its mean over the targets, summed over the quantiles."""
        quantiles = self.taken_outputs(networks, batch, key)
        losses = quantile_huber(quantiles, target).sum(-1)
        return (batch.weight * losses).mean(), {"errors": losses, "mean_q": quantiles.mean()}
