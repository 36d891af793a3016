"""A loss that keeps the last hidden layer's units from being active too often."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from rollwright.errors import SettingError
from rollwright.networks import ActorCritic, QNetworks
from rollwright.settings import checks
from rollwright.settings.declaration import checked


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """An `extra_loss` for PPO, A2C and DQN: coef · meanⱼ [bⱼ > β]·(ln(bⱼ/β) + β/bⱼ − 1).

    bⱼ is the batch's mean of unit j, in the policy's or the Q-network's last hidden layer.
    """

    beta: float = 0.1
    """The mean activity up to which a unit costs nothing."""
    coef: float = 1e-5
    """The weight of the loss."""

    def __post_init__(self) -> None:
        checked("beta", self.beta, checks.number(0, above=True))
        checked("coef", self.coef, checks.number(0))

    def __call__(self, networks: Any, batch: Any) -> tuple[Array, dict[str, Array]]:
        """The loss, and the share of units that pay it."""
        if isinstance(networks, QNetworks):
            units = networks.q.last_hidden(batch.observation)
        elif isinstance(networks, ActorCritic):
            units = networks.actor(
                networks.step(batch.observation, batch.extras.get("memory"))[0][0]
            )
        else:
            raise SettingError(f"Sparsity knows no last hidden layer of {type(networks).__name__}.")
        means = units.reshape(-1, units.shape[-1]).mean(0)
        return self.of_means(means), {"active_units": (means > self.beta).mean()}

    def of_means(self, means: Float[Array, " units"]) -> Array:
        """The loss, given each unit's mean."""
        ratios = jnp.maximum(means, self.beta) / self.beta
        return self.coef * (jnp.log(ratios) + 1 / ratios - 1).mean()
