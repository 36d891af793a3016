"""Deep Q-learning (Mnih et al. 2015), with the improvements of Rainbow (Hessel et al. 2018)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import Space, spaces
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rollwright import Batch, Decision, Situation, Update
from rollwright.errors import SettingError
from rollwright.learners import (
    Metrics,
    OffPolicyLearner,
    Prediction,
    refuse_restart,
    require_discrete,
    step,
)
from rollwright.maths import (
    Support,
    batched_index,
    branch,
    cross_entropy,
    linear_decay,
    polyak,
    when,
)
from rollwright.networks import QNetwork, QNetworks
from rollwright.replay import Prioritized, Sampler, parts_by_job
from rollwright.settings.dqn import DQNSettings, RainbowSettings


class DQNState(NamedTuple):
    optimizer: Any
    since_copy: Int[ArrayLike, ""]
    """Steps of all environments since the target last moved."""


def _target_shape(self: DQNSettings, batch: Batch) -> tuple[Any, ...]:
    rows = len(batch.reward)
    return ((rows, self.support_dim),) * 2 if self.categorical else (rows,)


class DQN(DQNSettings, OffPolicyLearner):
    """Regress Q(s, a) on r + γ maxₐ Q̄(s′, a), and act ε-greedily."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[QNetworks, DQNState]:
        action_space = require_discrete(type(self).__name__, action_space)
        q = self.build_network(observation_space, action_space, key)
        networks = QNetworks(q, q, int(action_space.start))
        optimizer = self.optimizer(networks, "q").initial_state()
        return networks, DQNState(optimizer, np.zeros((), np.int32))

    @step.instance(QNetwork)
    def build_network(
        self, observation_space: Space[Any], action_space: spaces.Discrete[Any], key: PRNGKeyArray
    ) -> QNetwork:
        """A fresh network, of which the target starts as a copy."""
        support = Support.between(self.min_v, self.max_v, self.support_dim)
        return QNetwork(
            observation_space,
            action_space,
            key=key,
            policy=self.policy,
            policy_kwargs=self.policy_kwargs,
            dueling=self.dueling,
            support=support if self.categorical else None,
            noisy_std=self.noisy_std if self.noisy else None,
        )

    # Acting

    @step.array(lambda progress: np.shape(progress))  # noqa: PLW0108 - it names the argument
    def exploration_rate(self, progress: Any) -> Any:
        """ε, given the share of training that is done."""
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        return linear_decay(start, end, progress, self.exploration_fraction)

    def _epsilon(self, progress: Any) -> Any:
        return self.exploration_rate(progress) if self.is_training else self.evaluation_eps

    def outside_training(self) -> Self:
        return self if self.evaluation_eps is None else self.acting_only()

    def act(self, networks: QNetworks, situation: Situation, key: PRNGKeyArray) -> Decision:
        if situation.deterministic:
            scores = networks.q(situation.observation)
        else:
            noise_key, key = jax.random.split(key) if self.noisy else (None, key)
            values = networks.q(situation.observation, noise_key)
            draws = jax.random.uniform(key, (1 + len(values),), jnp.float32)
            explores = situation.warming_up | (draws[0] < self._epsilon(situation.progress))
            scores = jnp.where(explores, draws[1:], values)
        return Decision(networks.first_action + _best(scores, situation.action_mask))

    def prediction(self, networks: QNetworks, situation: Situation) -> Prediction:
        return Prediction(q=networks.q(situation.observation))

    # The target and the loss

    @step.array(_target_shape)
    def critic_target(self, networks: QNetworks, batch: Batch, key: PRNGKeyArray) -> Any:
        """y = r + γ Q̄(s′, a′), where a′ is the best legal action of Q̄, or with `double`, of Q.

        With `categorical`: the returns r + γz for each atom z, and their probabilities.
        """
        target, ahead = networks.target, self.next_outputs(networks, batch, key)
        if target.support is None:
            return batch.reward + batch.discount * ahead[:, 0]
        returns = batch.reward[:, None] + batch.discount[:, None] * target.support.atoms
        return returns, jax.nn.softmax(ahead)

    @step.critic_loss
    def critic_loss(
        self, networks: QNetworks, batch: Batch, target: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """Huber's loss of Q(s, a) − y.

        With `categorical`: the cross-entropy from the target, as projected onto the atoms.
        """
        taken = self.taken_outputs(networks, batch, key)
        if self.categorical:
            losses, divergences = cross_entropy(target, taken)
            errors = losses if self.categorical_priority == "cross_entropy" else divergences
        else:
            errors = taken[:, 0] - target
            losses = optax.huber_loss(errors)
        return (batch.weight * losses).mean(), {
            "errors": errors,
            "mean_q": networks.q.values(taken).mean(),
        }

    def next_outputs(
        self, networks: QNetworks, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, "batch outputs"]:
        """Those of the target network, for the best legal action a′."""
        keys, target = self._noise_keys(key), networks.target
        outputs = target.outputs(batch.next_observation, keys[0])
        scores = (
            networks.q(batch.next_observation, keys[1]) if self.double else target.values(outputs)
        )
        return _of_action(outputs, _best(scores, batch.extras.get("next_action_mask")))

    def taken_outputs(
        self, networks: QNetworks, batch: Batch, key: PRNGKeyArray
    ) -> Float[Array, "batch outputs"]:
        """Those of the network that learns, for the action that was taken."""
        outputs = networks.q.outputs(batch.observation, self._noise_keys(key)[2])
        return _of_action(outputs, batch.action - networks.first_action)

    def _noise_keys(self, key: PRNGKeyArray) -> Any:
        """For the noisy layers in Q̄(s′), Q(s′) and Q(s)."""
        return jax.random.split(key, 3) if self.noisy else [None] * 3

    @step.same_networks
    def update_targets(self, networks: QNetworks, tau: ArrayLike) -> QNetworks:
        """Q̄ ← (1 − τ)Q̄ + τQ, every `target_update_interval` steps."""
        return dataclasses.replace(networks, target=polyak(networks.target, networks.q, tau))

    # The update

    def update(
        self, networks: QNetworks, state: DQNState, batch: Batch, key: PRNGKeyArray, progress: Array
    ) -> Update:
        target, support = self.critic_target(networks, batch, key), networks.q.support
        if support is not None:
            support = support.covering(*target)
            target = support.project(*target)

        def loss(networks: QNetworks) -> tuple[Array, Metrics]:
            return self.critic_loss(networks, batch, target, key)

        networks, optimizer, metrics = self.descend(
            networks, "q", loss, state.optimizer, batch, branch(key, 0), name="loss"
        )
        if support is not None:  # the targets place its ends, and the optimiser does not
            networks = eqx.tree_at(lambda whole: whole.q.support, networks, support)
            metrics |= {"min_v": support.low, "max_v": support.high}
        return Update(networks, state._replace(optimizer=optimizer), metrics)

    def after_steps(
        self, networks: QNetworks, state: DQNState, steps: int, progress: Array
    ) -> Update:
        copies, since_copy = jnp.divmod(state.since_copy + steps, self.target_update_interval)
        tau = 1 - (1 - self.tau) ** copies
        return Update(
            when(copies > 0, lambda networks: self.update_targets(networks, tau), networks),
            state._replace(since_copy=since_copy),
            {"rollout/exploration_rate": self.exploration_rate(progress)},
        )

    # `prioritized=True` stands for a sampler in `replay`

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        sampler = self.replay.sampler
        if isinstance(sampler, Prioritized):
            if self.defaults()["prioritized"] and not self.prioritized:
                raise SettingError("prioritized=False, but replay names a prioritised sampler.")
        elif self.prioritized and isinstance(sampler, Sampler):  # or a checkpoint lacks its code
            if "sampler" in parts_by_job(values.get("replay", self.defaults()["replay"])):
                raise SettingError("replay names another sampler, so pass prioritized=False.")
            sampler = Prioritized(alpha=0.5) if self.categorical else Prioritized()
            object.__setattr__(self, "replay", self.replay.replace(sampler=sampler))

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().overridden(saved, given)
        refuse_restart(saved, values, "noisy_std")
        if values["prioritized"] != saved["prioritized"] and "replay" not in given:
            values["replay"] = {job: saved["replay"][job] for job in ("keeper", "hindsight")}
        return values


class Rainbow(RainbowSettings, DQN):
    """The same learner, with every switch on."""


def _best(scores: Float[Array, "*batch actions"], legal: Array | None) -> Int[Array, "*batch"]:
    return (scores if legal is None else jnp.where(legal, scores, -jnp.inf)).argmax(-1)


def _of_action(outputs: Float[Array, "batch actions atoms"], action: Array) -> Array:
    return batched_index(outputs.swapaxes(1, 2), action[:, None])
