"""TD3 (Fujimoto, van Hoof and Meger 2018), and DDPG (Lillicrap et al. 2016) within it."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.learners import (
    Metrics,
    OffPolicyLearner,
    OptimizerStates,
    Prediction,
    critics_at,
    step,
)
from rollwright.maths import branch, when
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder, with_dropout
from rollwright.settings.td3 import DDPGSettings, TD3Settings

_OF_ACTOR = ("actor_loss", "actor_gradient_norm")


class DDPGState(NamedTuple):
    optimizers: OptimizerStates
    metrics: Metrics
    """Of the actor's latest step."""


class DDPG(DDPGSettings, OffPolicyLearner):
    """The critic regresses on r + γ Q̄(s′, π̄(s′)), and the actor climbs Q(s, π(s))."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, DDPGState]:
        builder = NetworkBuilder(self, observation_space, action_space, key, widths=(400, 300))
        actor = self.build_actor(builder)
        networks = builder.assemble(actor, self.build_critics(builder, actor), target_actor=True)
        states = (self.optimizer(networks, part).initial_state() for part in ("actor", "critics"))
        zero: Any = np.zeros((), np.float32)
        return networks, DDPGState(OptimizerStates(*states), dict.fromkeys(_OF_ACTOR, zero))

    @step.instance(eqx.Module)
    def build_actor(self, builder: NetworkBuilder) -> Any:
        """A fresh actor: a module from observations to actions from −1 to 1."""
        return builder.deterministic_actor()

    @step.instance(Critics)
    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        """Fresh critics."""
        return builder.critics(actor, self.policy_kwargs.n_critics or 1)

    # Acting

    @step.array(lambda networks: (networks.scale.size,))
    def choose_action(
        self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray
    ) -> Float[Array, " actions"]:
        """The policy's action, from −1 to 1, before the warm-up and any `action_noise`."""
        return networks.actor(situation.observation)

    def act(self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray) -> Decision:
        action = self.choose_action(networks, situation, key)
        return networks.decide(action, situation, key, self.action_noise)

    def prediction(self, networks: ActorAndCritics, situation: Situation) -> Prediction:
        return Prediction(q=critics_at(networks, situation))

    def initial_memory(self, networks: ActorAndCritics) -> Any:
        return networks.initial_noise(self.action_noise)

    def outside_training(self) -> Self:
        return self.replace(action_noise=None)

    # The target and the losses

    @step.array(lambda networks, batch: (len(batch.reward), networks.scale.size))
    def target_action(
        self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, "batch actions"]:
        """a′ = π̄(s′)."""
        return networks.target_actor(batch.next_observation)

    @step.array(lambda values: values.shape[1:])
    def combine_critics(self, values: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """One value from those of all critics, for the target: the least."""
        return values.min(0)

    @step.per_row
    def critic_target(self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray) -> Array:
        """y = r + γ Q̄(s′, a′)."""
        values = networks.target_q(batch.next_observation, self.target_action(networks, batch, key))
        return batch.reward + batch.discount * self.combine_critics(values)

    @step.critic_loss
    def critic_loss(
        self, networks: ActorAndCritics, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """(Q(s, a) − y)², summed over the critics."""
        q = networks.q(batch.observation, networks.scale.to_unit(batch.action))
        loss = (batch.weight * (q - target) ** 2).mean(-1).sum()
        return loss, {"errors": jnp.abs(q - target).mean(0), "mean_q": q.mean()}

    @step.per_row
    def actor_objective(
        self, networks: ActorAndCritics, batch: Batch, action: Float[Array, "batch actions"]
    ) -> Float[Array, " batch"]:
        """What the actor maximises, given its own actions: as in the paper, the first critic."""
        first = eqx.tree_at(lambda whole: whole.critics.heads, networks, networks.critics.heads[:1])
        return first.q(batch.observation, action)[0]

    @step.same_networks
    def update_targets(self, networks: ActorAndCritics, tau: ArrayLike) -> ActorAndCritics:
        """Q̄ ← (1 − τ)Q̄ + τQ, and likewise π̄."""
        return networks.with_targets_moved(tau)

    # The update

    def update(
        self, networks: ActorAndCritics, state: DDPGState, batch: Batch, key: Array, progress: Array
    ) -> Update:
        target, key = self.critic_target(with_dropout(networks, key), batch, key), branch(key, 0)

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            return self.critic_loss(networks, batch, target, key)

        networks, critics, metrics = self.descend(
            networks, "critics", loss, state.optimizers.critics, batch, key, name="critic_loss"
        )
        state = state._replace(optimizers=state.optimizers._replace(critics=critics))
        networks, state = self.update_actor(networks, state, batch, branch(key, 0))
        # A fault is reported once. Kept, it would stop the run again after its cause was gone.
        kept = state._replace(metrics=jax.tree.map(jnp.nan_to_num, state.metrics))
        return Update(networks, kept, metrics | state.metrics)

    def update_actor(
        self, networks: ActorAndCritics, state: DDPGState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, DDPGState]:
        """One gradient step of the actor, after which the targets move."""

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            action = networks.actor(batch.observation)
            return -self.actor_objective(networks, batch, action).mean(), {}

        networks, actor, metrics = self.descend(
            networks, "actor", loss, state.optimizers.actor, batch, key, name="actor_loss"
        )
        return self.update_targets(networks, self.tau), DDPGState(
            state.optimizers._replace(actor=actor), {name: metrics[name] for name in _OF_ACTOR}
        )


class TD3(TD3Settings, DDPG):
    """DDPG with the lesser of two critics, a noisy target action, and a delayed actor."""

    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        return builder.critics(actor, self.policy_kwargs.n_critics or 2)

    def target_action(self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray) -> Array:
        """a′ = π̄(s′), plus clipped Gaussian noise."""
        action, bound = super().target_action(networks, batch, key), self.target_noise_clip
        noise = self.target_policy_noise * jax.random.normal(key, action.shape, jnp.float32)
        return jnp.clip(action + jnp.clip(noise, -bound, bound), -1, 1)

    def update_actor(
        self, networks: ActorAndCritics, state: DDPGState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, DDPGState]:
        """DDPG's, once in `policy_delay` calls."""
        phase, update = (state.optimizers.phase + 1) % self.policy_delay, super().update_actor
        state = state._replace(optimizers=state.optimizers._replace(phase=phase))
        return when(phase == 0, lambda both: update(*both, batch, key), (networks, state))
