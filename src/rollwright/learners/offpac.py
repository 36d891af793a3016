"""Off-policy actor-critic (Degris, White and Sutton 2012), with Retrace and CAPO's targets."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.errors import SettingError
from rollwright.learners import Metrics, OffPolicyLearner, Prediction, require_discrete, step
from rollwright.maths import (
    Categorical,
    Joint,
    batched_index,
    linear_decay,
    polyak,
    retrace,
    when,
    where,
)
from rollwright.networks import PolicyAndQ, PolicyAndQOutputs, refuse_training_mode
from rollwright.settings.offpac import OffPACSettings

Logits = Float[Array, "*batch actions"]
Flags = Bool[Array, "*batch actions"]

_LEAST_STEP, _LARGEST_LOGIT = 0.1, 50.0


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


class Targets(NamedTuple):
    """For each step of the trajectories. No gradient passes through them."""

    q: Float[Array, "time batch"]
    value: Float[Array, "time batch"]
    advantage: Float[Array, "time batch"]
    ratio: Float[Array, "time batch"]
    """π/μ of the action taken."""


class OffPAC(OffPACSettings, OffPolicyLearner):
    """Act from μ = (1 − ε)·π_b + ε/n, and learn π and Q from trajectories of that."""

    learns_from_trajectories: ClassVar[bool] = True
    default_optimizer: ClassVar[tuple[str, float]] = ("rmsprop", 1e-5)

    def validate(self) -> None:
        super().validate()
        parts: Any = self.replay
        if parts.hindsight is not None:
            raise SettingError("Hindsight changes what the behaviour saw, which OffPAC must know.")
        if self.demonstrations is not None:
            raise SettingError(
                "OffPAC must know the chance of each action, which demonstrations do not hold."
            )
        if self.clear_replay and not parts.in_order:
            raise SettingError(f"{type(parts.keeper).__name__} needs clear_replay=False.")

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[OffPACNetworks, OffPACState]:
        action_space = require_discrete(type(self).__name__, action_space)
        live = self.build_network(observation_space, action_space, key)
        refuse_training_mode(live, type(self).__name__)
        epsilon: Any = np.array(self.exploration_rate(np.float32(0)), np.float32)
        networks = OffPACNetworks(live, live, live, epsilon, int(action_space.start))
        optimizer = self.optimizer(networks, "live").initial_state()
        counters: Any = *[np.zeros((), np.int32)] * 3, np.zeros((), np.float32)
        state = OffPACState(optimizer, optimizer if self.alternates else None, *counters)
        return networks, state

    @step.instance(PolicyAndQ)
    def build_network(
        self, observation_space: Space[Any], action_space: spaces.Discrete[Any], key: PRNGKeyArray
    ) -> PolicyAndQ:
        """A fresh network, of which the behaviour and the target start as copies."""
        options: Any = {"policy": self.policy, "policy_kwargs": self.policy_kwargs}
        return PolicyAndQ(observation_space, action_space, key=key, **options)

    # Acting

    def outside_training(self) -> Self:
        return self.acting_only()

    @step.array(lambda networks: networks.live.q_head.bias.shape)
    def probabilities(self, networks: OffPACNetworks, situation: Situation) -> Array:
        """What actions are drawn from: μ while `is_training`, and otherwise π."""
        if not self.is_training:
            logits = networks.live(situation.observation).logits
            return Categorical.of(logits, situation.action_mask).probs
        logits = networks.behaviour(situation.observation).logits
        legal = _legal(situation.action_mask, logits)
        epsilon = jnp.where(situation.warming_up, 1.0, networks.epsilon)
        return (1 - epsilon) * Categorical.of(logits, legal).probs + epsilon * legal / legal.sum()

    @step.array(lambda: ())
    def exploration_rate(self, progress: ArrayLike) -> Float[Array, ""]:
        """ε, given the share of training that is done."""
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        return linear_decay(start, end, progress, self.exploration_fraction)

    def act(self, networks: OffPACNetworks, situation: Situation, key: PRNGKeyArray) -> Decision:
        probs = self.probabilities(networks, situation)
        if situation.deterministic:
            action, chance = probs.argmax(), jnp.float32(1)
        else:
            action = jax.random.categorical(key, jnp.log(probs))
            chance = probs[action]
        return Decision(networks.first_action + action, extras={"probability": chance})

    def prediction(self, networks: OffPACNetworks, situation: Situation) -> Prediction:
        outputs = networks.live(situation.observation)
        policy = Categorical.of(outputs.logits, situation.action_mask)
        joint = Joint(None, Categorical(policy.log_probs[None]))
        return Prediction(joint, self._value(outputs, policy.probs), outputs.q)

    # The target and the losses. A batch's axes are time and trajectories, and in these steps its
    # actions count from 0.

    @step.per_row
    def critic_target(self, batch: Batch, q: Array, next_value: Array, ratio: Array) -> Array:
        """Retrace's target for Q(s, a), from Q̄(s, a), V̄(s′) and π(a|s)/μ(a|s)."""
        return retrace(batch.reward, batch.discount, q, next_value, ratio, batch.weight > 0)

    def _targets(self, networks: OffPACNetworks, logits: Array, batch: Batch) -> Targets:
        """From the lagging network, under the policy that `logits` give."""
        probs, lagging = _policy(logits, batch).probs, networks.target(batch.observation)
        next_logits = jax.lax.stop_gradient(networks.live(batch.next_observation).logits)
        next_probs = Categorical.of(next_logits, batch.extras.get("next_action_mask")).probs
        next_value = self._value(networks.target(batch.next_observation), next_probs)
        ratio = batched_index(probs, batch.action) / batch.extras["probability"]
        old_q = batched_index(lagging.q, batch.action)
        q = self.critic_target(batch, old_q, next_value, ratio)
        value = (probs * lagging.q).sum(-1) + jnp.minimum(ratio, 1) * (q - old_q)
        return Targets(q, value, q - self._value(lagging, probs), ratio)

    @step.critic_loss
    def critic_loss(
        self, outputs: PolicyAndQOutputs, targets: Targets, batch: Batch
    ) -> tuple[Array, Metrics]:
        """(Q(s, a) − y)², and with `value_head` the same for V."""
        q = batched_index(outputs.q, batch.action)
        errors = q - targets.q
        loss = _mean(errors**2, batch)
        if self.value_head:
            loss += _mean((outputs.value - targets.value) ** 2, batch)
        priorities = jnp.abs(errors).mean(0, where=batch.weight > 0)
        return loss, {"errors": priorities, "mean_q": _mean(q, batch)}

    @step.loss()
    def actor_loss(self, logits: Array, targets: Targets, batch: Batch) -> tuple[Array, Metrics]:
        """The importance-weighted policy gradient, or a distance to CAPO's targets."""
        policy, legal = _policy(logits, batch), _legal(batch.extras.get("action_mask"), logits)
        if self.policy_loss == "gradient":
            log_prob = batched_index(policy.log_probs, batch.action)
            losses = -targets.ratio * targets.advantage * log_prob
        else:
            taken = batch.action[..., None] == np.arange(logits.shape[-1])
            wanted = logit_targets(
                logits,
                taken,
                legal,
                targets.advantage,
                rule=self.logit_step,
                max_alpha=self.max_alpha,
            )
            losses = distance(self.policy_loss, logits, wanted, legal)
        loss = _mean(losses, batch)
        entropy = -_mean((policy.probs * policy.log_probs).sum(-1), batch)
        norm = _mean(jnp.sqrt((logits**2).sum(-1, where=legal) + 1e-12), batch)
        return loss - self.ent_coef * entropy + self.logit_coef * norm, {
            "policy_loss": loss,
            "entropy_loss": -entropy,
            "logit_norm": norm,
        }

    def _value(self, outputs: PolicyAndQOutputs, probs: Array) -> Float[Array, "*batch"]:
        return outputs.value if self.value_head else (probs * outputs.q).sum(-1)

    @step.same_networks
    def update_targets(self, networks: OffPACNetworks, tau: ArrayLike) -> OffPACNetworks:
        """Q̄ ← (1 − τ)Q̄ + τQ. τ is 0 between the rounds of `target_update_interval`."""
        return dataclasses.replace(networks, target=polyak(networks.target, networks.live, tau))

    def sync_targets(self, networks: OffPACNetworks) -> OffPACNetworks:
        return dataclasses.replace(self.update_targets(networks, 1.0), behaviour=networks.live)

    # The update

    def update(
        self, networks: OffPACNetworks, state: OffPACState, batch: Batch, key: Array, progress: Any
    ) -> Update:
        given, batch = batch, batch._replace(action=batch.action - networks.first_action)
        is_policy_round = state.since_policy_round == self.critic_rounds

        def loss(networks: OffPACNetworks) -> tuple[Array, Metrics]:
            outputs = networks.live(batch.observation)
            targets = self._targets(networks, jax.lax.stop_gradient(outputs.logits), batch)
            value_loss, critic_metrics = self.critic_loss(outputs, targets, batch)
            of_policy, policy_metrics = self.actor_loss(outputs.logits, targets, batch)
            of_critic = self.vf_coef * value_loss
            total = of_critic + of_policy
            if self.alternates:
                total = jnp.where(is_policy_round, of_policy, of_critic)
            return total, {
                **critic_metrics,
                **policy_metrics,
                "value_loss": value_loss,
                "ratio": _mean(targets.ratio, batch),
                "advantages": targets.advantage,
                "probs": batched_index(_policy(outputs.logits, batch).probs, batch.action),
            }

        # Each kind of round has its own optimiser, so that no momentum moves the idle part.
        before = state.optimizer
        if self.alternates:
            before = where(is_policy_round, state.policy_optimizer, before)
        networks, after, metrics = self.descend(
            networks, "live", loss, before, given, key, name="loss"
        )
        either = state._replace(policy_optimizer=after), state._replace(optimizer=after)
        state = where(is_policy_round, *either) if self.alternates else either[1]
        metrics["trajectory_length"] = (batch.weight > 0).sum(0).mean()
        if self.policy_loss == "gradient":
            return Update(networks, state, metrics)

        def agreement(_: Array) -> Array:
            probs = _policy(networks.live(batch.observation).logits, batch).probs
            moved = batched_index(probs, batch.action) - metrics["probs"]
            return _mean(moved * metrics["advantages"] > 0, batch)

        state = state._replace(agreement=when(is_policy_round, agreement, state.agreement))
        return Update(networks, state, {**metrics, "towards_target": state.agreement})

    def after_steps(
        self, networks: OffPACNetworks, state: Any, steps: int, progress: Any
    ) -> Update:
        # ε falls only with the behaviour, but a new run raises it at once.
        epsilon = jnp.maximum(networks.epsilon, self.exploration_rate(progress))
        networks = dataclasses.replace(networks, epsilon=epsilon)
        return Update(networks, state, {"rollout/exploration_rate": epsilon})

    def after_round(
        self, networks: OffPACNetworks, state: OffPACState, progress: Array, start: Any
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
            self.update_targets(networks, tau),
            behaviour=polyak(networks.behaviour, networks.live, behaviour_tau),
            epsilon=jnp.where(is_due, self.exploration_rate(progress), networks.epsilon),
        )
        return networks, state

    def forgets(self, state: OffPACState) -> Bool[Array, ""] | None:
        return state.since_behaviour == 0 if self.clear_replay else None


def _legal(mask: Flags | None, like: Array) -> Flags:
    return jnp.ones(like.shape, bool) if mask is None else mask


def _policy(logits: Array, batch: Batch) -> Categorical:
    return Categorical.of(logits, batch.extras.get("action_mask"))


def _mean(values: Float[Array, "time batch"], batch: Batch) -> Array:
    """Over the real steps: padding has no weight."""
    assert values.shape == batch.weight.shape
    return (batch.weight * values).sum() / batch.weight.sum()


# Coordinate ascent policy optimisation (CAPO): targets for logits, and distances to them


def logit_targets(
    logits: Logits,
    taken: Flags,
    legal: Flags,
    advantage: Float[Array, "*batch"],
    *,
    rule: str,
    max_alpha: ArrayLike = 10.0,
) -> Logits:
    """Move the taken action's logit with the advantage's sign: further, the rarer it is."""
    assert advantage.shape == logits.shape[:-1]
    log_prob = Categorical.of(logits, legal).log_probs.sum(-1, where=taken)
    if rule == "log":
        size = jnp.minimum(-log_prob, max_alpha)
    else:
        size = jnp.minimum(jnp.exp(-log_prob), max_alpha) * -jnp.expm1(log_prob)
    change = jnp.sign(advantage) * (size + _LEAST_STEP)
    moved = logits + change[..., None] * (taken - legal / legal.sum(-1, keepdims=True))
    return jax.lax.stop_gradient(jnp.clip(moved, -_LARGEST_LOGIT, _LARGEST_LOGIT))


def distance(name: str, logits: Logits, targets: Logits, legal: Flags) -> Float[Array, "*batch"]:
    """One of `kl` (of the policy from its target), `earth_mover` and `mse`."""
    policy, wanted = Categorical.of(logits, legal), Categorical.of(targets, legal)
    if name == "kl":
        return (policy.probs * (policy.log_probs - wanted.log_probs)).sum(-1)
    if name == "earth_mover":
        return jnp.abs((policy.probs - wanted.probs).cumsum(-1)).mean(-1, where=legal)
    return ((logits - targets) ** 2).mean(-1, where=legal)
