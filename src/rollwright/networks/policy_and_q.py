"""OffPAC's network: logits and action values, over one Discrete action."""

from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.maths.randomness import branch, numpy_generator
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.layers import Dense, Initializer
from rollwright.settings.networks import NetworkSettings


class Estimates(NamedTuple):
    logits: Float[Array, "*batch actions"]
    q: Float[Array, "*batch actions"]
    value: Float[Array, "*batch"]
    """From the value head, which is trained only if it is asked for."""


class PolicyAndQ(eqx.Module):
    """PPO's networks, with a head of action values on the critic's side."""

    base: ActorCritic
    q_head: Dense

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        policy: str,
        settings: NetworkSettings,
        key: PRNGKeyArray,
    ) -> None:
        self.base = ActorCritic(
            observation_space, action_space, key=key, policy=policy, policy_kwargs=settings
        )
        initializer = Initializer(numpy_generator(branch(key, 0)), settings.ortho_init)
        self.q_head = initializer.dense(self.base.critic.size, int(action_space.n), gain=1.0)

    def __call__(self, observation: Any) -> Estimates:
        """For any leading axes. Whatever goes unused is never computed."""
        base = self.base
        assert base.head.logits is not None
        (for_actor, for_critic), _ = base.step(observation, None)
        logits, latent = base.head.logits(base.actor(for_actor)), base.critic(for_critic)
        return Estimates(logits, self.q_head(latent), base.value_head(latent)[..., 0])
