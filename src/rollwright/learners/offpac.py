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
from rollwright.experience.transition import Batch, Decision, Situation
from rollwright.learners.descent import Metrics
from rollwright.learners.learner import Update
from rollwright.learners.off_policy import OffPolicyLearner, falling_rate, require_discrete
from rollwright.maths.distributions import Categorical
from rollwright.maths.logit_targets import Flags, distance, logit_targets
from rollwright.maths.returns import retrace
from rollwright.maths.trees import moved_towards, when, where
from rollwright.networks.policy_and_q import Estimates, PolicyAndQ
from rollwright.settings.research import OffPACSettings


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
    rounds: Int[Array, "3"]
    """Since the target moved, since the behaviour did, and since the policy's round."""
    agreement: Float[Array, ""]
    """The share of probabilities that the policy's latest step moved the way that was asked."""


class OffPACLearner(OffPACSettings, OffPolicyLearner):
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
        counters: Any = np.zeros(3, np.int32), np.zeros((), np.float32)
        state = OffPACState(optimizer, optimizer if self.alternates else None, *counters)
        return OffPACNetworks(live, live, live, epsilon, int(action_space.start)), state

    def outside_training(self) -> "OffPACLearner":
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
        lagging = networks.target(batch.observation)
        taken = (batch.action - networks.first_action)[..., None] == np.arange(lagging.q.shape[-1])
        legal = _legal(batch.extras.get("action_mask"), taken)
        next_policy = Categorical.of(
            networks.live(batch.next_observation).logits, batch.extras.get("next_action_mask")
        )
        next_value = self._value(networks.target(batch.next_observation), next_policy.probs)
        is_policy_round = state.rounds[2] == self.critic_rounds

        def mean(values: Float[Array, "time batch"]) -> Array:
            """Over the real steps: padding has no weight."""
            assert values.shape == batch.weight.shape
            return (batch.weight * values).sum() / batch.weight.sum()

        def loss(networks: OffPACNetworks) -> tuple[Array, Metrics]:
            logits, q, value = networks.live(batch.observation)
            policy = Categorical.of(logits, legal)
            probs = jax.lax.stop_gradient(policy.probs)
            ratio = _of(taken, probs) / batch.extras["probability"]
            old_q = _of(taken, lagging.q)
            returns = retrace(
                batch.reward, batch.discount, old_q, next_value, ratio, batch.weight > 0
            )
            advantage = returns - self._value(lagging, probs)

            errors = _of(taken, q) - returns
            critic_loss = mean(errors**2)
            if self.value_head:
                corrected = (probs * lagging.q).sum(-1) + jnp.minimum(ratio, 1) * (returns - old_q)
                critic_loss += mean((value - corrected) ** 2)

            if self.policy_loss == "gradient":
                policy_loss = -mean(ratio * advantage * _of(taken, policy.log_probs))
            else:
                targets = logit_targets(logits, taken, legal, advantage, rule=self.logit_step)
                policy_loss = mean(distance(self.policy_loss, logits, targets, legal))
            entropy = -mean((policy.probs * policy.log_probs).sum(-1))
            norm = mean(jnp.sqrt(_of(legal, logits**2) + 1e-12))

            of_critic = self.vf_coef * critic_loss
            of_policy = policy_loss - self.ent_coef * entropy + self.logit_coef * norm
            total = of_critic + of_policy
            if self.alternates:
                total = jnp.where(is_policy_round, of_policy, of_critic)
            return total, {
                "loss": total,
                "value_loss": critic_loss,
                "policy_loss": policy_loss,
                "entropy_loss": -entropy,
                "logit_norm": norm,
                "ratio": mean(ratio),
                "trajectory_length": (batch.weight > 0).sum(0).mean(),
                "errors": jnp.abs(errors).mean(0, where=batch.weight > 0),
                "advantages": advantage,
                "probs": _of(taken, probs),
            }

        networks, state, metrics = self._step(networks, state, loss, batch, is_policy_round)
        if self.policy_loss == "gradient":
            return Update(networks, state, metrics)

        def agreement(_: Array) -> Array:
            probs = Categorical.of(networks.live(batch.observation).logits, legal).probs
            return mean((_of(taken, probs) - metrics["probs"]) * metrics["advantages"] > 0)

        state = state._replace(agreement=when(is_policy_round, agreement, state.agreement))
        return Update(networks, state, {**metrics, "towards_target": state.agreement})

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
        epsilon = jnp.maximum(
            networks.epsilon, falling_rate(self, progress)
        )  # a new run's is higher
        networks = dataclasses.replace(networks, epsilon=epsilon)
        return Update(networks, state, {"rollout/exploration_rate": epsilon})

    def after_round(
        self, networks: OffPACNetworks, state: OffPACState, progress: Array
    ) -> tuple[OffPACNetworks, OffPACState]:
        periods = (self.target_update_interval, self.behaviour_update_interval)
        rounds = (state.rounds + 1) % np.array([*periods, self.critic_rounds + 1], np.int32)
        shares = jnp.where(rounds[:2] == 0, jnp.array([self.tau, self.behaviour_tau]), 0.0)
        networks = dataclasses.replace(
            networks,
            target=moved_towards(networks.target, networks.live, shares[0]),
            behaviour=moved_towards(networks.behaviour, networks.live, shares[1]),
            epsilon=jnp.where(rounds[1] == 0, falling_rate(self, progress), networks.epsilon),
        )
        return networks, state._replace(rounds=rounds)

    def forgets(self, state: OffPACState) -> Bool[Array, ""] | None:
        return state.rounds[1] == 0 if self.clear_replay else None


class _OwnPolicy(OffPACLearner):
    """Acts from π, the policy that is being learned."""

    def probabilities(self, networks: OffPACNetworks, situation: Situation) -> Array:
        logits = networks.live(situation.observation).logits
        return Categorical.of(logits, situation.action_mask).probs


def _legal(mask: Flags | None, like: Array) -> Flags:
    return jnp.ones(like.shape, bool) if mask is None else mask


def _of(chosen: Flags, values: Float[Array, "*batch actions"]) -> Float[Array, "*batch"]:
    return jnp.where(chosen, values, 0.0).sum(-1)
