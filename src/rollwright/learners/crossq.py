"""CrossQ (Bhatt et al. 2024)."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Batch, Update
from rollwright.learners import SAC, Metrics, OptimizerStates, step
from rollwright.maths import branch
from rollwright.networks import ActorAndCritics, BatchRenorm, Critics, NetworkBuilder
from rollwright.settings.crossq import CrossQSettings


class CrossQ(CrossQSettings, SAC):
    """SAC with no target networks. Batch renormalisation keeps its critics stable instead.

    The critics see (s, a) and (s′, a′) in one pass, so that both share the batch's statistics.
    `critic_target` and `critic_loss` are therefore given values, and do not call the critics.
    """

    takes_discrete: ClassVar[bool] = False
    critic_widths: ClassVar[tuple[int, ...]] = (1024, 1024)
    default_optimizer: ClassVar[Any] = ("adam", {"eps": 1e-8, "betas": (0.5, 0.999)})

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, OptimizerStates]:
        networks, state = super().init(observation_space, action_space, key)
        absent: Any = {"target_actor": None, "target_critics": None}
        return dataclasses.replace(networks, **absent), state

    def build_actor(self, builder: NetworkBuilder) -> Any:
        return builder.gaussian_actor(use_sde=self.use_sde, batch_norm=self._batch_norm())

    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        count = self.policy_kwargs.n_critics or 2
        return builder.critics(actor, count, batch_norm=self._batch_norm())

    def _batch_norm(self) -> Any:
        settings = self.policy_kwargs
        layer = functools.partial(
            BatchRenorm,
            momentum=settings.batch_norm_momentum,
            eps=settings.batch_norm_eps,
            warmup_steps=settings.renorm_warmup_steps,
        )
        return layer if settings.batch_norm else None

    @step.per_row
    def critic_target(  # type: ignore[override]
        self,
        networks: ActorAndCritics,
        batch: Batch,
        next_q: Float[Array, "critics batch"],
        log_prob: Float[Array, " batch"],
    ) -> Float[Array, " batch"]:
        """y = r + γ(Q(s′, a′) − η log π(a′|s′)). No gradient passes through it."""
        value = self.combine_critics(next_q) - self.temperature(networks) * log_prob
        return batch.reward + batch.discount * value

    @step.critic_loss
    def critic_loss(  # type: ignore[override]
        self, q: Float[Array, "critics batch"], batch: Batch, target: Float[Array, " batch"]
    ) -> tuple[Array, Metrics]:
        """½(Q(s, a) − y)², summed over the critics."""
        loss = 0.5 * (batch.weight * (q - target) ** 2).mean(-1).sum()
        return loss, {"errors": jnp.abs(q - target).mean(0), "mean_q": q.mean()}

    def update_critics(
        self, networks: ActorAndCritics, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        next_action, log_prob = networks.actor(batch.next_observation).sample(key)
        observations, actions = jax.tree.map(
            lambda now, after: jnp.concatenate([now, after]),
            (batch.observation, networks.scale.to_unit(batch.action)),
            (batch.next_observation, next_action),
        )

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            q, next_q = jnp.split(networks.q(observations, actions), 2, -1)
            target = self.critic_target(networks, batch, next_q, log_prob)
            return self.critic_loss(q, batch, jax.lax.stop_gradient(target))

        networks, critics, metrics = self.descend(
            networks, "critics", loss, state.critics, batch, branch(key, 1), name="critic_loss"
        )
        return Update(networks, state._replace(critics=critics), metrics)
