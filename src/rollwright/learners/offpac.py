"""Off-policy actor-critic (Degris, White and Sutton 2012), with Retrace and CAPO's targets."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.learners.base import Update
from rollwright.learners.off_policy import OffPolicyLearner, falling_rate, require_discrete
from rollwright.learners.optimizer import Metrics
from rollwright.maths.distributions import Categorical, picked
from rollwright.maths.logit_targets import Flags, distance, logit_targets
from rollwright.maths.returns import retrace
from rollwright.maths.trees import polyak, when, where
from rollwright.networks.q_networks import Estimates, PolicyAndQ
from rollwright.settings.checks import steps_in
from rollwright.settings.offpac import OffPACSettings
from rollwright.transition import Batch, Decision, Situation


class OffPACNetworks(eqx.Module):
    """The network that learns, and two whole copies that lag: one acts, and one gives targets."""

    live: PolicyAndQ
    behaviour: PolicyAndQ
    target: PolicyAndQ
    epsilon: Float[Array, ""]
    first_action: int = eqx.field(static=True)


class OffPACState(NamedTuple):
    optimizer: Any
    policy_optimizer: Any
    """For the policy's rounds, if it has its own."""
    since_target: Int[Array, ""]
    """Rounds since the target moved."""
    since_behaviour: Int[Array, ""]
    since_policy_round: Int[Array, ""]
    agreement: Float[Array, ""]
    """The share of probabilities that the policy's latest step moved the way that was asked."""


class _Targets(NamedTuple):
    """For each step of the trajectories. No gradient passes through them."""

    q: Float[Array, "time batch"]
    value: Float[Array, "time batch"]
    advantage: Float[Array, "time batch"]
    ratio: Float[Array, "time batch"]
    """π/μ of the action taken."""


class OffPAC(OffPACSettings, OffPolicyLearner):
    """Act from μ = (1 − ε)·π_b + ε/n, and learn π and Q from trajectories of that."""

    learns_from_trajectories: ClassVar[bool] = True
    usual_optimizer: ClassVar[tuple[str, float]] = ("rmsprop", 1e-5)

    def validate(self) -> None:
        super().validate()
        parts: Any = self.replay
        if parts.hindsight is not None:
            raise SettingError("Hindsight changes what the behaviour saw, which OffPAC must know.")
        if self.clear_replay and not parts.in_order:
            raise SettingError(f"{type(parts.keeper).__name__} needs clear_replay=False.")

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[OffPACNetworks, OffPACState]:
        action_space = require_discrete("OffPAC", action_space)
        live = PolicyAndQ(observation_space, action_space, self.policy, self.policy_kwargs, key)
        epsilon: Any = np.array(self.exploration_initial_eps, np.float32)
        optimizer = self.descent(live).initial_state()
        counters: Any = *[np.zeros((), np.int32)] * 3, np.zeros((), np.float32)
        state = OffPACState(optimizer, optimizer if self.alternates else None, *counters)
        return OffPACNetworks(live, live, live, epsilon, int(action_space.start)), state

    def warm_up_in(self, total_timesteps: int) -> int:
        return steps_in(total_timesteps, self.learning_starts, usual=50_000)

    def outside_training(self) -> "OffPAC":
        return _OwnPolicy(**self.values())

    def probabilities(self, networks: OffPACNetworks, situation: Situation) -> Array:
        """What actions are drawn from."""
        logits = networks.behaviour(situation.observation).logits
        legal = _legal(situation.action_mask, logits)
        epsilon = jnp.where(situation.warming_up, 1.0, networks.epsilon)
        return (1 - epsilon) * Categorical.of(logits, legal).probs + epsilon * legal / legal.sum()

    def act(self, networks: OffPACNetworks, situation: Situation, key: PRNGKeyArray) -> Decision:
        probs = self.probabilities(networks, situation)
        if situation.deterministic:
            action, chance = probs.argmax(), jnp.float32(1)
        else:
            action = jax.random.categorical(key, jnp.log(probs))
            chance = probs[action]
        return Decision(networks.first_action + action, extras={"probability": chance})

    def update(
        self, networks: OffPACNetworks, state: OffPACState, batch: Batch, key: Array, progress: Any
    ) -> Update:
        given, batch = batch, batch._replace(action=batch.action - networks.first_action)
        is_policy_round = state.since_policy_round == self.critic_rounds

        def loss(networks: OffPACNetworks) -> tuple[Array, Metrics]:
            estimates = networks.live(batch.observation)
            targets = self._targets(networks, jax.lax.stop_gradient(estimates.logits), batch)
            of_critic, critic_metrics = self._critic_loss(estimates, targets, batch)
            of_policy, policy_metrics = self._policy_loss(estimates.logits, targets, batch)
            total = of_critic + of_policy
            if self.alternates:
                total = jnp.where(is_policy_round, of_policy, of_critic)
            return total, {"loss": total, **critic_metrics, **policy_metrics}

        networks, state, metrics = self._step(networks, state, loss, given, is_policy_round)
        metrics["trajectory_length"] = (batch.weight > 0).sum(0).mean()
        if self.policy_loss == "gradient":
            return Update(networks, state, metrics)

        def agreement(_: Array) -> Array:
            probs = _policy(networks.live(batch.observation).logits, batch).probs
            moved = picked(probs, batch.action) - metrics["probs"]
            return _mean(moved * metrics["advantages"] > 0, batch)

        state = state._replace(agreement=when(is_policy_round, agreement, state.agreement))
        return Update(networks, state, {**metrics, "towards_target": state.agreement})

    def _targets(self, networks: OffPACNetworks, logits: Array, batch: Batch) -> _Targets:
        """From Retrace on the lagging network, under the policy that `logits` give."""
        probs, lagging = _policy(logits, batch).probs, networks.target(batch.observation)
        next_logits = jax.lax.stop_gradient(networks.live(batch.next_observation).logits)
        next_probs = Categorical.of(next_logits, batch.extras.get("next_action_mask")).probs
        next_value = self._value(networks.target(batch.next_observation), next_probs)
        ratio = picked(probs, batch.action) / batch.extras["probability"]
        old_q = picked(lagging.q, batch.action)
        q = retrace(batch.reward, batch.discount, old_q, next_value, ratio, batch.weight > 0)
        value = (probs * lagging.q).sum(-1) + jnp.minimum(ratio, 1) * (q - old_q)
        return _Targets(q, value, q - self._value(lagging, probs), ratio)

    def _critic_loss(
        self, estimates: Estimates, targets: _Targets, batch: Batch
    ) -> tuple[Array, Metrics]:
        errors = picked(estimates.q, batch.action) - targets.q
        loss = _mean(errors**2, batch)
        if self.value_head:
            loss += _mean((estimates.value - targets.value) ** 2, batch)
        priorities = jnp.abs(errors).mean(0, where=batch.weight > 0)
        return self.vf_coef * loss, {"value_loss": loss, "errors": priorities}

    def _policy_loss(self, logits: Array, targets: _Targets, batch: Batch) -> tuple[Array, Metrics]:
        """The importance-weighted policy gradient, or a distance to CAPO's targets."""
        policy, legal = _policy(logits, batch), _legal(batch.extras.get("action_mask"), logits)
        if self.policy_loss == "gradient":
            losses = -targets.ratio * targets.advantage * picked(policy.log_probs, batch.action)
        else:
            taken = batch.action[..., None] == np.arange(logits.shape[-1])
            wanted = logit_targets(logits, taken, legal, targets.advantage, rule=self.logit_step)
            losses = distance(self.policy_loss, logits, wanted, legal)
        loss = _mean(losses, batch)
        entropy = -_mean((policy.probs * policy.log_probs).sum(-1), batch)
        norm = _mean(jnp.sqrt((logits**2).sum(-1, where=legal) + 1e-12), batch)
        return loss - self.ent_coef * entropy + self.logit_coef * norm, {
            "policy_loss": loss,
            "entropy_loss": -entropy,
            "logit_norm": norm,
            "ratio": _mean(targets.ratio, batch),
            "advantages": targets.advantage,
            "probs": picked(policy.probs, batch.action),
        }

    def _value(self, estimates: Estimates, probs: Array) -> Float[Array, "*batch"]:
        return estimates.value if self.value_head else (probs * estimates.q).sum(-1)

    def _step(
        self, networks: OffPACNetworks, state: OffPACState, loss: Any, batch: Batch, turn: Array
    ) -> tuple[OffPACNetworks, OffPACState, Metrics]:
        """Each kind of round has its own optimiser, so that no momentum moves the idle part."""
        descend = functools.partial(self.descend, networks, "live", loss)
        if not self.alternates:
            networks, after, metrics = descend(state.optimizer, batch, self.max_grad_norm)
            return networks, state._replace(optimizer=after), metrics
        before = where(turn, state.policy_optimizer, state.optimizer)
        networks, after, metrics = descend(before, batch, self.max_grad_norm)
        either = state._replace(policy_optimizer=after), state._replace(optimizer=after)
        return networks, where(turn, *either), metrics

    def after_steps(
        self, networks: OffPACNetworks, state: Any, steps: int, progress: Any
    ) -> Update:
        # ε falls only with the behaviour, but a new run raises it at once.
        epsilon = jnp.maximum(networks.epsilon, falling_rate(self, progress))
        networks = dataclasses.replace(networks, epsilon=epsilon)
        return Update(networks, state, {"rollout/exploration_rate": epsilon})

    def after_round(
        self, networks: OffPACNetworks, state: OffPACState, progress: Array
    ) -> tuple[OffPACNetworks, OffPACState]:
        state = state._replace(
            since_target=(state.since_target + 1) % self.target_update_interval,
            since_behaviour=(state.since_behaviour + 1) % self.behaviour_update_interval,
            since_policy_round=(state.since_policy_round + 1) % (self.critic_rounds + 1),
        )
        tau = jnp.where(state.since_target == 0, self.tau, 0.0)
        is_due = state.since_behaviour == 0
        behaviour_tau = jnp.where(is_due, self.behaviour_tau, 0.0)
        networks = dataclasses.replace(
            networks,
            target=polyak(networks.target, networks.live, tau),
            behaviour=polyak(networks.behaviour, networks.live, behaviour_tau),
            epsilon=jnp.where(is_due, falling_rate(self, progress), networks.epsilon),
        )
        return networks, state

    def forgets(self, state: OffPACState) -> Bool[Array, ""] | None:
        return state.since_behaviour == 0 if self.clear_replay else None


class _OwnPolicy(OffPAC):
    """Acts from π, the policy that is being learned."""

    def probabilities(self, networks: OffPACNetworks, situation: Situation) -> Array:
        logits = networks.live(situation.observation).logits
        return Categorical.of(logits, situation.action_mask).probs


def _legal(mask: Flags | None, like: Array) -> Flags:
    return jnp.ones(like.shape, bool) if mask is None else mask


def _policy(logits: Array, batch: Batch) -> Categorical:
    return Categorical.of(logits, batch.extras.get("action_mask"))


def _mean(values: Float[Array, "time batch"], batch: Batch) -> Array:
    """Over the real steps: padding has no weight."""
    assert values.shape == batch.weight.shape
    return (batch.weight * values).sum() / batch.weight.sum()
