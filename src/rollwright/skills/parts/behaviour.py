"""Behaviour policies μ = (1 − ε)·b + ε/n, whose ε may shrink by a factor every so many updates."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Transition, Update
from rollwright.learners import DQN, PPO, Estimates, require_discrete
from rollwright.networks import ActorCritic, QNetworks
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import Tunable, scheduled

_BASES = ("softmax", "argmax")


class Behaviour(Tunable):
    """What both learners share."""

    behaviour: str = setting("softmax", checks.choice("behaviour", _BASES), "b: softmax or argmax")
    temperature: float = setting(1.0, scheduled(0, above=True), "divides the softmax's scores")
    decay_every: int | None = setting(
        None, checks.optional(checks.compiled_count()), "updates after which ε shrinks"
    )
    decay: float = setting(0.9, checks.number(0, 1), "the factor by which it does")

    def probabilities(
        self, scores: Float[Array, "*batch n"], epsilon: ArrayLike, legal: Array | None = None
    ) -> Float[Array, "*batch n"]:
        """μ of each action, given their Q-values or the logarithms of π."""
        legal = jnp.ones(scores.shape, bool) if legal is None else legal
        scores = jnp.where(legal, scores / self.temperature, -jnp.inf)
        best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1])
        base = jax.nn.softmax(scores) if self.behaviour == "softmax" else best
        return (1 - epsilon) * base + epsilon * legal / legal.sum(-1, keepdims=True)

    def decayed(self, start: ArrayLike, floor: ArrayLike, updates: Int[Array, ""]) -> Array:
        """ε after this many updates."""
        if self.decay_every is None:
            return jnp.asarray(start)
        return jnp.maximum(
            start * self.decay ** (updates // self.decay_every), jnp.minimum(floor, start)
        )


def _counted(networks: Any) -> Any:
    return eqx.tree_at(lambda whole: whole.updates, networks, networks.updates + 1)


class _CountedQNetworks(QNetworks):
    updates: Int[ArrayLike, ""]


class BoltzmannDQN(Behaviour, DQN):
    """DQN that draws from the softmax of Q, mixed with ε.

    With `decay_every`, ε goes from `exploration_initial_eps` to `exploration_final_eps`
    geometrically, by gradient steps, in place of its linear schedule.
    """

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[Any, Any]:
        own, state = super().init(observation_space, action_space, key)
        return _CountedQNetworks(own.q, own.target, own.first_action, np.zeros((), np.int32)), state

    def _rate(self, networks: Any, progress: Array) -> Any:
        if not self.is_training:
            return self.evaluation_eps
        if self.decay_every is None:
            return self.exploration_rate(progress)
        return self.decayed(
            self.exploration_initial_eps, self.exploration_final_eps, networks.updates
        )

    def act(self, networks: Any, situation: Situation, key: PRNGKeyArray) -> Decision:
        if situation.deterministic:
            return super().act(networks, situation, key)
        noise_key, key = jax.random.split(key)
        epsilon = jnp.where(situation.warming_up, 1.0, self._rate(networks, situation.progress))
        values = networks.q(situation.observation, noise_key)
        chances = self.probabilities(values, epsilon, situation.action_mask)
        return Decision(networks.first_action + jax.random.categorical(key, jnp.log(chances)))

    def update(
        self, networks: Any, state: Any, batch: Batch, key: PRNGKeyArray, progress: Array
    ) -> Update:
        update = super().update(networks, state, batch, key, progress)
        return update._replace(networks=_counted(update.networks))

    def after_steps(self, networks: Any, state: Any, steps: int, progress: Array) -> Update:
        metrics = {"rollout/exploration_rate": self._rate(networks, progress)}
        return super().after_steps(networks, state, steps, progress)._replace(metrics=metrics)


class _CountedActorCritic(ActorCritic):
    updates: Int[ArrayLike, ""]

    def __init__(self, plain: ActorCritic) -> None:
        for name, value in vars(plain).items():
            setattr(self, name, value)
        self.updates = np.zeros((), np.int32)


class EpsilonPPO(Behaviour, PPO):
    """PPO on Discrete actions that draws from π mixed with ε. Its ratio is π/μ."""

    epsilon: float = setting(0.1, scheduled(0, 1), "the share of uniform draws")
    final_epsilon: float = setting(0.01, checks.number(0, 1), "the least that it decays to")

    def build_networks(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> ActorCritic:
        require_discrete(type(self).__name__, action_space)
        return _CountedActorCritic(super().build_networks(observation_space, action_space, key))

    def _rate(self, networks: Any) -> Array:
        return self.decayed(self.epsilon, self.final_epsilon, networks.updates)

    def _behaving(self, networks: Any, policy: Any, legal: Array | None) -> Any:
        """μ, as a distribution like π."""
        chances = self.probabilities(
            policy.discrete.log_probs[..., 0, :], self._rate(networks), legal
        )
        logarithms = jnp.maximum(jnp.log(chances), -1e30)[..., None, :]
        return policy._replace(discrete=policy.discrete._replace(log_probs=logarithms))

    def act(self, networks: Any, situation: Situation, key: PRNGKeyArray) -> Decision:
        decision = super().act(networks, situation, key)
        if situation.deterministic:
            return decision
        features, _ = networks.step(situation.observation, situation.memory)
        policy, _ = networks.heads(features, situation.action_mask)
        action = self._behaving(networks, policy, situation.action_mask).sample(key)
        return decision._replace(action=networks.head.unflatten(action))

    def estimate(self, networks: Any, rollout: Transition) -> Estimates:
        old = super().estimate(networks, rollout)
        behaving = self._behaving(networks, old.policy, rollout.extras.get("action_mask"))
        return old._replace(log_prob=networks.log_prob(behaving, rollout.action))

    def update(
        self, networks: Any, state: Any, rollout: Transition, key: Array, progress: Array
    ) -> Update:
        after, state, metrics = super().update(networks, state, rollout, key, progress)
        return Update(
            _counted(after), state, {**metrics, "rollout/exploration_rate": self._rate(networks)}
        )
