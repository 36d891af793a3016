"""Proximal policy optimisation (Schulman et al. 2017), with any surrogate objective."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Transition, Update, objectives
from rollwright.errors import SettingError
from rollwright.learners import ActorCriticLearner, Estimates, Metrics, call_hook, step
from rollwright.maths import Joint, mean_of, replicated, sharded, standardize, where_rows
from rollwright.networks import ActorCritic
from rollwright.objectives import Objective, Sample
from rollwright.settings.ppo import PPOSettings, RecurrentPPOSettings


class PPOState(NamedTuple):
    optimizer: Any
    penalty: Float[Array, ""]
    """β, for objectives that adapt a penalty between updates."""


class Rows(NamedTuple):
    """Transitions, with all that is fixed about them during an update."""

    transitions: Transition
    old: Estimates
    low: Float[Array, "*batch"]
    high: Float[Array, "*batch"]


class PPO(PPOSettings, ActorCriticLearner):
    """Several epochs of minibatch steps on each rollout."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritic, PPOState]:
        networks = self.build_networks(observation_space, action_space, key)
        self.surrogate.refuse_unfit(networks.head.layout)
        penalty: Any = np.ones((), np.float32)
        return networks, PPOState(self.optimizer(networks).initial_state(), penalty)

    # The losses

    @step.loss()
    def policy_loss(self, sample: Sample) -> tuple[Array, Metrics]:
        """Minus the mean of the `objective`, which by default is min(rA, clip(r)A)."""
        gains = jnp.asarray(self.surrogate(sample))
        if gains.shape != sample.ratio.shape:
            raise SettingError(
                f"objective must give one value for each sample, of shape {sample.ratio.shape}, "
                f"but gave shape {gains.shape}."
            )
        return -gains.mean(), {}

    @step.loss()
    def value_loss(self, values: Float[Array, "*batch"], old: Estimates) -> tuple[Array, Metrics]:
        """(V(s) − R)², where V may be clipped to within `clip_range_vf` of its old value."""
        errors = (values - old.target) ** 2
        if self.clip_range_vf is not None:
            moved = jnp.clip(values - old.value, -self.clip_range_vf, self.clip_range_vf)
            clipped = (old.value + moved - old.target) ** 2
            errors = jnp.maximum(errors, clipped) if self.pessimistic_value_clip else clipped
        return errors.mean(), {}

    # The update

    def update(
        self,
        networks: ActorCritic,
        state: PPOState,
        rollout: Transition,
        key: Array,
        progress: Array,
    ) -> Update:
        objective, old = self.surrogate, self.estimate(networks, rollout)
        if (counted := rollout.is_present) is not None:
            old = old._replace(
                advantage=jnp.where(counted, old.advantage, 0.0),
                target=jnp.where(counted, old.target, old.value),
            )
        diagnostics = self.diagnostics(old, counted)
        if self.standardizes("rollout"):
            old = old._replace(advantage=standardize(old.advantage, counted))
        bounds = objective.bounds(
            old.policy, networks.head.flatten(rollout.action), self.clip_range
        )
        data = Rows(rollout, old, *(jnp.broadcast_to(end, old.value.shape) for end in bounds))

        def compare(networks: ActorCritic, policy: Joint, batch: Rows) -> Sample:
            log_ratio = networks.log_prob(policy, batch.transitions.action) - batch.old.log_prob
            advantage = batch.old.advantage
            if self.standardizes("minibatch"):
                advantage = standardize(advantage, batch.transitions.is_present)
            return Sample(
                ratio=jnp.exp(log_ratio),
                advantage=advantage,
                kl=objective.divergence(batch.old.policy, policy),
                progress=progress,
                low=batch.low,
                high=batch.high,
                penalty=state.penalty,
            )

        def loss(networks: ActorCritic, rows: Rows) -> tuple[Array, Metrics, ActorCritic]:
            batch = self._from_rows(sharded(rows))
            (policy, values), tracked = self.evaluate_for_loss(networks, batch.transitions)
            policy, values, scale = _without_absent(policy, values, batch)
            sample = compare(networks, policy, batch)
            policy_loss, of_policy = self.policy_loss(sample)
            value_loss, of_value = self.value_loss(values, batch.old)
            policy_loss, value_loss = scale * policy_loss, scale * value_loss
            total, metrics = self.total_loss(
                networks,
                batch.transitions,
                batch.old,
                policy=policy,
                policy_loss=policy_loss,
                value_loss=value_loss,
            )
            if self.target_kl is not None:
                metrics["approx_kl"] = _approximate_kl(sample.ratio, batch.transitions.is_present)
            metrics = {**of_policy, **of_value, **metrics, "policy_gradient_loss": policy_loss}
            return total, metrics, tracked

        networks, optimizer, metrics = self.optimizer(networks).epochs(
            loss,
            state.optimizer,
            replicated(self._to_rows(data)),  # a minibatch draws on every environment
            key,
            n_epochs=self.n_epochs,
            batch_size=self.batch_size // self.sequence_length,
            should_stop=None if self.target_kl is None else self._exceeds_target_kl,
        )

        # Measured afresh: figures from within the last epoch would mix parameter versions.
        policy, _ = networks.evaluate(rollout)
        policy, _, scale = _without_absent(policy, old.value, data)
        final = compare(networks, policy, data)
        metrics |= diagnostics | self._policy_change(final, old.policy.kl(policy), counted)
        penalty = objective.next_penalty(final._replace(kl=scale * final.kl))
        if penalty is None:
            return Update(networks, PPOState(optimizer, state.penalty), metrics)
        return Update(networks, PPOState(optimizer, penalty), {**metrics, "kl_penalty": penalty})

    def batch_sizes(self, n_envs: int) -> dict[str, int]:
        rows = min(self.batch_size, n_envs * self.n_steps) // self.sequence_length
        sequences = f"The count of {self.sequence_length}-step sequences in batch_size"
        return {sequences if self.recurrent else "batch_size": rows}

    def _exceeds_target_kl(self, metrics: Metrics) -> Array:
        assert self.target_kl is not None
        return metrics["approx_kl"] > 1.5 * self.target_kl

    def _policy_change(self, final: Sample, kl: Array, counted: Array | None) -> dict[str, Any]:
        metrics = {
            "approx_kl": _approximate_kl(final.ratio, counted),
            "kl": mean_of(kl, counted),
            "max_kl": kl.max(),
            "clip_fraction": mean_of(self.surrogate.triggered(final), counted),
            "clip_range": self.clip_range,
            "ratios": final.ratio,
            "kls": kl,
            "clip_lows": final.low,
            "clip_highs": final.high,
        }
        if self.clip_range_vf is not None:
            metrics["clip_range_vf"] = self.clip_range_vf
        return metrics

    def _to_rows(self, data: Rows) -> Rows:
        """From time × environments to the rows that are shuffled: steps, or sequences of them."""
        length = self.sequence_length
        row = (length,) if self.recurrent else ()
        if spare := self.n_steps % length:  # the last sequence then overlaps the one before it
            steps = np.r_[: self.n_steps - spare, self.n_steps - length : self.n_steps]
            data = jax.tree.map(lambda array: array[steps], data)
        return jax.tree.map(
            lambda array: array.swapaxes(0, 1).reshape(-1, *row, *array.shape[2:]), data
        )

    def _from_rows(self, rows: Rows) -> Rows:
        return jax.tree.map(lambda array: array.swapaxes(0, 1), rows) if self.recurrent else rows

    # The setting `objective`

    @classmethod
    def check_field(cls, name: str, value: Any) -> Any:
        value = super().check_field(name, value)
        return objectives.check(value) if name == "objective" else value

    @property
    def surrogate(self) -> Objective:
        """The `objective`, as an object."""
        if isinstance(given := self.objective, str):
            return objectives.get(given)
        return given if isinstance(given, Objective) else _FunctionObjective(function=given)


class RecurrentPPO(RecurrentPPOSettings, PPO):
    """The same learner, with sb3-contrib's defaults."""


class _FunctionObjective(Objective):
    function: Callable[[Sample], Array]

    def __call__(self, sample: Sample) -> Array:
        return call_hook("objective", self.function, sample)


def _approximate_kl(ratio: Array, counted: Array | None) -> Float[Array, ""]:
    return mean_of(ratio - 1 - jnp.log(ratio), counted)


def _without_absent(policy: Joint, values: Array, batch: Rows) -> tuple[Joint, Array, Any]:
    """The old policy and values where a player is absent, so that no loss has a gradient there.

    The last result scales a mean over all rows to one over the others.
    """
    if (counted := batch.transitions.is_present) is None:
        return policy, values, 1
    policy, values = where_rows(counted, (policy, values), (batch.old.policy, batch.old.value))
    return policy, values, counted.size / jnp.maximum(counted.sum(), 1)
