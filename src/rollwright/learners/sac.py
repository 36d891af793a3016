"""Soft actor-critic (Haarnoja et al. 2018), also for Discrete actions (Christodoulou 2019)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.errors import SettingError
from rollwright.learners import (
    Metrics,
    OffPolicyLearner,
    Optimizer,
    OptimizerStates,
    Prediction,
    critics_at,
    refuse_restart,
    step,
)
from rollwright.maths import Categorical, Joint, OneHot, branch, when
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder, with_dropout
from rollwright.settings.sac import SACSettings

_OF_ACTOR = ("actor_loss", "actor_gradient_norm", "entropy", "ent_coef_loss")


class SAC(SACSettings, OffPolicyLearner):
    """Maximise the return plus η times the policy's entropy. η is the temperature, `ent_coef`.

    For Discrete actions, the policy's probabilities stand in for a drawn action, so that each mean
    over actions is exact.
    """

    takes_discrete: ClassVar[bool] = True
    """False in a variant whose critics need Box actions."""
    critic_widths: ClassVar[tuple[int, ...] | None] = None
    """Where `net_arch` gives none, if not the actor's."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorAndCritics, OptimizerStates]:
        builder = NetworkBuilder(
            self,
            observation_space,
            action_space,
            key,
            critic_widths=self.critic_widths,
            takes_discrete=self.takes_discrete,
        )
        self.require_fit(sum(builder.scale.layout.options))
        actor = self.build_actor(builder)
        networks = builder.assemble(actor, self.build_critics(builder, actor))
        parts = ["actor", "critics"]
        if self.learns_temperature:
            start: Any = np.array(np.log(self.initial_temperature), np.float32)
            networks = dataclasses.replace(networks, log_ent_coef=start)
            parts.append("log_ent_coef")
        state = OptimizerStates(*(self.optimizer(networks, part).initial_state() for part in parts))
        held: Any = dict.fromkeys(_OF_ACTOR, np.zeros((), np.float32))
        return networks, state._replace(metrics=held if self.policy_delay > 1 else None)

    @step.instance(eqx.Module)
    def build_actor(self, builder: NetworkBuilder) -> Any:
        """A fresh actor: a module from observations to a `SquashedGaussian`, or to a `OneHot`."""
        if builder.is_discrete:
            return builder.categorical_actor()
        return builder.gaussian_actor(use_sde=self.use_sde)

    @step.instance(Critics)
    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        """Fresh critics."""
        return builder.critics(actor, self.policy_kwargs.n_critics or 2)

    def optimizer(self, networks: ActorAndCritics, part: str) -> Optimizer:
        if part == "log_ent_coef":  # plain Adam, as in SB3: weight decay would pull η towards 1
            return Optimizer(networks.log_ent_coef, "adam", {"eps": 1e-8}, self.learning_rate)
        if part == "critics" and self.qf_learning_rate is not None:
            faster = self.with_traced(learning_rate=self.qf_learning_rate)
            return super(SAC, faster).optimizer(networks, part)
        return super().optimizer(networks, part)

    # Acting

    @step.array(lambda networks: (networks.scale.size,))
    def choose_action(
        self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray
    ) -> Float[Array, " actions"]:
        """The policy's action, from −1 to 1 or one-hot, before the warm-up and any noise."""
        policy = networks.policy(situation.observation, situation.action_mask)
        if situation.deterministic:
            return policy.mode()
        if self.use_sde:
            lasting = situation.lasting_key(self.sde_sample_freq)
            return networks.actor.explore(situation.observation, lasting)
        return policy.sample(key)[0]

    def act(self, networks: ActorAndCritics, situation: Situation, key: PRNGKeyArray) -> Decision:
        action, uniform = self.choose_action(networks, situation, key), not self.use_sde_at_warmup
        return networks.decide(action, situation, key, self.action_noise, uniform_warm_up=uniform)

    def prediction(self, networks: ActorAndCritics, situation: Situation) -> Prediction:
        policy = networks.policy(situation.observation, situation.action_mask)
        if not isinstance(policy, OneHot):
            return Prediction(policy, q=critics_at(networks, situation))
        q = self.combine_critics(networks.critics(situation.observation, None, networks.actor))
        return Prediction(Joint(None, Categorical(policy.log_probs[None])), q=q)

    def initial_memory(self, networks: ActorAndCritics) -> Any:
        return networks.initial_noise(self.action_noise)

    def outside_training(self) -> Self:
        return self.replace(action_noise=None)

    # The target and the losses

    @step.array(lambda: ())
    def temperature(self, networks: ActorAndCritics) -> ArrayLike:
        """η."""
        return self.ent_coef if networks.log_ent_coef is None else jnp.exp(networks.log_ent_coef)

    @step.array(lambda values: values.shape[1:])
    def combine_critics(self, values: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """One value from those of all critics, for the target and for the actor: the least."""
        return values.min(0)

    @step.per_row
    def critic_target(self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray) -> Any:
        """y = r + γ(Q̄(s′, a′) − η log π(a′|s′)), with a′ drawn from π."""
        successor, mask = batch.next_observation, batch.extras.get("next_action_mask")
        action, log_prob = networks.draw(successor, mask, key)
        value = networks.combined(networks.target_q, self.combine_critics, successor, action)
        return batch.reward + batch.discount * (value - self.temperature(networks) * log_prob)

    @step.critic_loss
    def critic_loss(
        self, networks: ActorAndCritics, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """½(Q(s, a) − y)², summed over the critics."""
        q = networks.q(batch.observation, networks.scale.to_unit(batch.action))
        loss = 0.5 * (batch.weight * (q - target) ** 2).mean(-1).sum()
        return loss, {"errors": jnp.abs(q - target).mean(0), "mean_q": q.mean()}

    @step.per_row
    def actor_objective(
        self, networks: ActorAndCritics, batch: Batch, action: Float[Array, "batch actions"]
    ) -> Float[Array, " batch"]:
        """What the actor maximises besides its entropy, given its own actions: Q(s, a)."""
        return networks.combined(networks.q, self.combine_critics, batch.observation, action)

    @step.loss(entropy=lambda: ())
    def actor_loss(
        self, networks: ActorAndCritics, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """η log π(a|s) less the objective, with a drawn from π. The metric `entropy` tunes η."""
        action, log_prob = networks.draw(batch.observation, batch.extras.get("action_mask"), key)
        objective = self.actor_objective(networks, batch, action)
        loss = (self.temperature(networks) * log_prob - objective).mean()
        return loss, {"entropy": -log_prob.mean()}

    @step.loss()
    def temperature_loss(
        self, networks: ActorAndCritics, entropy: Float[Array, ""]
    ) -> tuple[Array, Metrics]:
        """log η · (H − H*), which raises η while the entropy H is below its target."""
        assert networks.log_ent_coef is not None
        return (entropy - self.target_entropy) * networks.log_ent_coef, {}

    def _entropy_wanted(self, networks: ActorAndCritics, batch: Batch) -> ArrayLike:
        """H*. For Discrete actions, it is a share of the entropy of a uniform legal choice."""
        if not isinstance(self.target_entropy, str):
            return self.target_entropy
        if not networks.scale.layout.options:
            return -networks.scale.size
        mask = batch.extras.get("action_mask")
        legal = networks.scale.size if mask is None else mask.sum(-1)
        return self.target_entropy_scale * jnp.log(jnp.float32(legal)).mean()

    @step.same_networks
    def update_targets(self, networks: ActorAndCritics, tau: ArrayLike) -> ActorAndCritics:
        """Q̄ ← (1 − τ)Q̄ + τQ. τ is 0 between the steps of `target_update_interval`."""
        return networks.with_targets_moved(tau)

    # The update

    def update(
        self,
        networks: ActorAndCritics,
        state: OptimizerStates,
        batch: Batch,
        key: Array,
        progress: Array,
    ) -> Update:
        temperature = self.temperature(networks)
        networks, state, of_critics = self.update_critics(networks, state, batch, key)
        networks, state, of_actor = self._actor_if_due(networks, state, batch, branch(key, 0))
        is_due = state.phase % self.target_update_interval == 0
        networks = self.update_targets(networks, jnp.where(is_due, self.tau, 0.0))
        period = min(math.lcm(self.target_update_interval, self.policy_delay), 2**31 - 1)
        state = state._replace(phase=(state.phase + 1) % period)
        return Update(networks, state, {**of_critics, **of_actor, "ent_coef": temperature})

    def _actor_if_due(
        self, networks: ActorAndCritics, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """`update_actor`, once in `policy_delay` calls."""
        if self.policy_delay == 1:
            return self.update_actor(networks, state, batch, key)

        def stepped(both: Any) -> Any:
            networks, state, metrics = self.update_actor(both[0], both[1], batch, key)
            held = {name: metrics.get(name, state.metrics[name]) for name in _OF_ACTOR}
            return networks, state._replace(metrics=held)

        is_due = (state.phase + 1) % self.policy_delay == 0
        networks, state = when(is_due, stepped, (networks, state))
        held: Any = state.metrics
        metrics = {name: held[name] for name in _OF_ACTOR[: 3 + self.learns_temperature]}
        # A fault is reported once. Kept, it would stop the run again after its cause was gone.
        return Update(networks, state._replace(metrics=jax.tree.map(jnp.nan_to_num, held)), metrics)

    def update_critics(
        self, networks: ActorAndCritics, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """One gradient step of the critics."""
        target, key = self.critic_target(with_dropout(networks, key), batch, key), branch(key, 1)

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            return self.critic_loss(networks, batch, target, key)

        networks, critics, metrics = self.descend(
            networks, "critics", loss, state.critics, batch, key, name="critic_loss"
        )
        return Update(networks, state._replace(critics=critics), metrics)

    def update_actor(
        self, networks: ActorAndCritics, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """One gradient step of the actor, and one of the temperature if that is learned."""

        def loss(networks: ActorAndCritics) -> tuple[Array, Metrics]:
            return self.actor_loss(networks, batch, key)

        networks, actor, metrics = self.descend(
            networks, "actor", loss, state.actor, batch, key, name="actor_loss"
        )
        if networks.log_ent_coef is None:
            return Update(networks, state._replace(actor=actor), metrics)

        def tuning(log_ent_coef: Array, entropy: Array) -> tuple[Array, Metrics]:
            tuned = dataclasses.replace(networks, log_ent_coef=log_ent_coef)
            aiming = self.with_traced(target_entropy=self._entropy_wanted(networks, batch))
            value, reported = aiming.temperature_loss(tuned, entropy)
            return value, {**reported, "ent_coef_loss": value}

        log_ent_coef, temperature, reported = self.optimizer(networks, "log_ent_coef").once(
            tuning, state.temperature, metrics["entropy"]
        )
        del reported["gradient_norm"]  # it is the entropy's distance from its target
        networks = dataclasses.replace(networks, log_ent_coef=log_ent_coef)
        state = state._replace(actor=actor, temperature=temperature)
        return Update(networks, state, metrics | reported)

    # What cannot change once the networks exist

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().overridden(saved, given)
        if str(values["ent_coef"]).startswith("auto_"):
            refuse_restart(saved, values, "ent_coef")
        return values

    def adjusted(self, name: str, value: Any) -> Self:
        if name == "ent_coef" and (self.learns_temperature or isinstance(value, str)):
            raise SettingError("Whether ent_coef is learned is fixed when the agent is made.")
        return super().adjusted(name, value)
