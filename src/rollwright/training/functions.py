"""Acting and updating as pure functions of arrays. Both drivers compile these."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from rollwright.compilation.programs import Size
from rollwright.compilation.sharing import shared
from rollwright.errors import DivergenceError, SettingError, SpaceError
from rollwright.learners import recall
from rollwright.learners.base import Learner, Reward, RewardFunction
from rollwright.learners.hooks import call_hook, call_named
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import as_key, keys_at, tick
from rollwright.maths.trees import all_finite, typed_like, where
from rollwright.replay.store import Contents
from rollwright.settings.hyperparameters import PROGRESS, WARM_UP, Static, with_row
from rollwright.training.normalizer import Normalizer, Rounding
from rollwright.transition import Decision, Situation, Transition

Row = Float[Array, " hyperparameters"]
"""The value of every hyperparameter at one update."""
Metrics = dict[str, Array]
LearnerArrays = tuple[PyTree, PyTree]
"""Those of a learner's networks, and those of the rest of its state."""

_WATCHED = ("loss", "gradient_norm", "errors")  # other metrics may be NaN for good reason
_REWARD_KEY = 2**31 - 1  # folded into an update's key. Learners fold in small numbers


class Policy(NamedTuple):
    """All that acting needs."""

    networks: PyTree
    normalizer: Normalizer


class Backlog(NamedTuple):
    """What a replay learner has collected since gradient steps were last due."""

    steps: Int[Array, ""]
    episodes: Int[Array, ""]


class State(NamedTuple):
    """All that an update changes. Arrays only: the rest is in a `Skeleton`."""

    policy: Policy
    learner: PyTree
    returns: Float[Array, " envs"]
    """Each environment's discounted return so far, for the reward normaliser."""
    backlog: Backlog | None
    rounding: Rounding
    reward: PyTree = None
    """The state of a `Reward`."""

    @property
    def arrays(self) -> LearnerArrays:
        """Those that the learner made."""
        return self.policy.networks, self.learner

    def holding(self, arrays: LearnerArrays) -> "State":
        """With other such arrays."""
        networks, learner = arrays
        return self._replace(policy=Policy(networks, self.policy.normalizer), learner=learner)


class ActingInput(NamedTuple):
    """Every environment at the moment of acting."""

    observation: PyTree
    action_mask: Bool[Array, "envs options"] | None
    memory: PyTree
    step_count: UInt32[Array, "2"]
    rollout_step: Int[Array, ""]


class UpdateMetrics(NamedTuple):
    """What an update reports."""

    scalars: dict[str, Float[Array, ""]]
    samples: dict[str, Array]
    finite: Bool[Array, ""]
    """If not, the state was kept as it was."""


def are_finite(metrics: Mapping[str, Array]) -> Bool[Array, ""]:
    """Whether an update's losses, gradients and errors are finite."""
    return all_finite([value for name, value in metrics.items() if name.endswith(_WATCHED)])


def divergence(scalars: dict[str, float], step: int) -> DivergenceError:
    """The error for an update that was not finite."""
    losses = [
        f"{name} is {'NaN' if np.isnan(value) else 'infinite'}"
        for name, value in scalars.items()
        if name.endswith(_WATCHED) and not np.isfinite(value)
    ]
    return DivergenceError(
        f"{', '.join(losses) or 'a parameter or statistic is not finite'} in the update at step "
        f"{step:,}. It was discarded, and the agent keeps its last good parameters. Check any "
        "custom loss or reward, or try a lower learning_rate or normalize=True."
    )


class Skeleton(Static[PyTree]):
    """What is left of a pytree without its arrays."""

    @classmethod
    def split(cls, whole: PyTree) -> tuple[PyTree, "Skeleton"]:
        """Its arrays, and its skeleton."""
        arrays, rest = eqx.partition(whole, eqx.is_array)
        return arrays, cls(rest, jax.tree.flatten(rest))

    def combine(self, arrays: PyTree) -> PyTree:
        """Undo `split`."""
        return eqx.combine(arrays, self.value)

    def arrays_of(self, method: str, whole: PyTree, before: PyTree) -> PyTree:
        """The arrays of what a user's method returned, which must be like those from `before`."""
        arrays, skeleton = self.split(whole)
        problem = f"{method} must return values like those from init"
        structure: object = jax.tree.structure(arrays)
        if skeleton != self or structure != jax.tree.structure(before):
            raise SettingError(
                f"{problem}. Whatever changes must be an array from the start: "
                "jnp.zeros(()), not 0."
            )
        arrays = typed_like(before, arrays)
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(arrays), strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise SettingError(
                    f"{problem}, but an array of {old.dtype}{list(old.shape)} became "
                    f"{new.dtype}{list(new.shape)}."
                )
        return arrays


@dataclasses.dataclass(frozen=True)
class Shaping:
    """What `reward_fn` and `continuing` do to raw transitions."""

    reward_fn: Static[Reward | RewardFunction | None]
    skeleton: Skeleton
    """Of a `Reward`'s state."""
    continuing: bool

    def apply(self, row: Row, state: PyTree, rows: Transition) -> Transition:
        """The rows, with any leading axes, as they are to be learned from."""
        reward_fn, axes = with_row(self.reward_fn, row), rows.reward.shape
        if isinstance(reward_fn, Reward):
            name, whole = type(reward_fn).__name__, self.skeleton.combine(state)
            reward = call_named(f"{name}.reward", reward_fn.rewards, whole, _flattened(rows))
            if getattr(reward, "shape", None) != (rows.reward.size,):
                raise SettingError(
                    f"{name} must give one reward for each transition, but for {rows.reward.size} "
                    f"of them it gave {getattr(reward, 'shape', type(reward).__name__)}."
                )
            rows = rows._replace(reward=jnp.asarray(reward, jnp.float32).reshape(axes))
        elif reward_fn is not None:
            mapped: RewardFunction = functools.partial(call_hook, "reward_fn", reward_fn)
            for _ in axes:
                mapped = jax.vmap(mapped)
            reward = jnp.asarray(mapped(rows), jnp.float32)
            if shape := reward.shape[len(axes) :]:
                raise SettingError(f"reward_fn must give one number, not shape {shape}.")
            rows = rows._replace(reward=reward)
        if self.continuing:
            rows = rows._replace(terminated=jnp.zeros_like(rows.terminated), truncated=rows.ended)
        return rows

    def observe(self, row: Row, state: PyTree, rollout: Transition) -> tuple[PyTree, Metrics]:
        """Show a `Reward` a rollout that has just been collected."""
        if not isinstance(part := with_row(self.reward_fn, row), Reward):
            return state, {}
        return self._call(part, "observe", "rollout/reward_", state, rollout)

    def update(
        self, row: Row, state: PyTree, rows: Transition, key: PRNGKeyArray
    ) -> tuple[PyTree, Metrics]:
        """Let a `Reward` learn from the raw rows that the learner has just learned from."""
        if not isinstance(part := with_row(self.reward_fn, row), Reward):
            return state, {}
        key = jax.random.fold_in(key, _REWARD_KEY)
        return self._call(part, "update", "reward_", state, _flattened(rows), key)

    def _call(
        self, part: Reward, method: str, prefix: str, state: PyTree, *arguments: Any
    ) -> tuple[PyTree, Metrics]:
        name = f"{type(part).__name__}.{method}"

        def checked() -> tuple[PyTree, Metrics]:
            match getattr(part, method)(self.skeleton.combine(state), *arguments):
                case (whole, Mapping() as metrics):
                    numbers = {str(key): jnp.asarray(metrics[key], jnp.float32) for key in metrics}
                    return self.skeleton.arrays_of(name, whole, state), numbers
            raise SettingError(f"{name} must return its state and a dictionary of metrics.")

        state, metrics = call_named(name, checked)
        for key, value in metrics.items():
            if value.ndim:
                raise SettingError(
                    f"{name} must report scalars, but {key} has shape {value.shape}."
                )
        return state, {key if "/" in key else prefix + key: value for key, value in metrics.items()}


def _flattened(rows: Transition) -> Transition:
    """With one leading axis."""
    count, axes = rows.reward.size, rows.reward.ndim
    return jax.tree.map(lambda column: column.reshape(count, *column.shape[axes:]), rows)


@dataclasses.dataclass(frozen=True)
class AgentFunctions:
    """Everything static about an agent. Equal ones share their compiled code.

    These learn from rollouts. `ReplayFunctions` learn from replay, behind the same `update`.
    """

    learner: Static[Learner]
    skeleton: Skeleton
    """Of the networks and the learner's state, as a pair."""
    spaces: Spaces
    shaping: Shaping
    size: Size = "large"
    is_normalizer_frozen: bool = False

    def networks(self, policy: Policy) -> PyTree:
        """The networks, whole."""
        skeleton, _ = self.skeleton.value
        return eqx.combine(policy.networks, skeleton)

    # Acting

    def for_acting(self) -> "AgentFunctions":
        """Without the code of rewards and replays, so that a change to it traces nothing anew."""
        shaping = Shaping(Static(None), Skeleton(None), continuing=False)
        return AgentFunctions(self.learner, self.skeleton, self.spaces, shaping)

    def blank_memory(self, row: Row, policy: Policy, n_envs: int) -> PyTree:
        """Every environment's memory at the start of an episode."""
        memory = recall.initial_memory(with_row(self.learner, row), self.networks(policy))
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_envs, *jnp.shape(leaf))), memory)

    def decide(
        self,
        row: Row,
        policy: Policy,
        given: ActingInput,
        base_keys: UInt32[Array, "2 envs 2"],
        *,
        deterministic: bool = False,
    ) -> Decision:
        """Act in every environment. `base_keys` are those for steps, and those for rollouts."""
        learner, networks = with_row(self.learner, row), self.networks(policy)
        n_envs = base_keys.shape[1]
        timing = (given.rollout_step, row[PROGRESS], given.rollout_step * n_envs < row[WARM_UP])

        def act(seen: PyTree, memory: PyTree, key: Array, lasting: Array, index: Array) -> Decision:
            observation, mask = seen
            situation = Situation(
                observation, mask, memory, deterministic, lasting, *timing, index, n_envs
            )
            decision = recall.act(learner, networks, situation, key)
            extras = {name: jnp.asarray(value) for name, value in decision.extras.items()}
            memory = typed_like(memory, jax.tree.map(jnp.asarray, decision.memory))
            return Decision(self._conformed(decision.action), memory, extras)

        return jax.vmap(act)(
            (policy.normalizer.observation(given.observation), given.action_mask),
            given.memory,
            keys_at(base_keys[0], given.step_count),
            keys_at(base_keys[1], tick(given.step_count, -given.rollout_step)),
            jax.lax.iota(jnp.int32, n_envs),
        )

    def _conformed(self, action: PyTree) -> PyTree:
        arrays = []
        for leaf, value in self.spaces.action.pairs(action):
            arrays.append(jnp.asarray(value, jnp.int32 if leaf.discrete else jnp.float32))
            if arrays[-1].shape != leaf.shape:
                raise SpaceError(
                    f"act gave {leaf.label} shape {arrays[-1].shape}, not {leaf.shape}."
                )
        return self.spaces.action.join(arrays)

    # Learning

    def update(
        self,
        row: Row,
        state: State,
        replay: Contents | None,
        rollout: Transition,
        key_words: UInt32[Array, "2"],
    ) -> tuple[State, Contents | None, UpdateMetrics]:
        """Learn from a raw rollout. `replay` is whatever the strategy lent."""
        learner, key = with_row(self.learner, row), as_key(key_words)
        updated, replay, metrics = self._learn(learner, row, state, replay, rollout, key)
        kept, reported = self._if_finite(learner, state, updated, metrics)
        return kept, replay, reported

    def has_room(self, replay: Contents | None, rows: int) -> Bool[Array, ""] | bool:
        """Whether `update` can take this many more transitions before the host has to step in."""
        return True

    @shared()
    def absorb(self, row: Row, state: State, rollout: Transition) -> State:
        """The state with a raw rollout in its normaliser's statistics."""
        shaped = self.shaping.apply(row, state.reward, rollout)
        return self._absorb(with_row(self.learner, row), state, shaped)

    def _learn(
        self,
        learner: Learner,
        row: Row,
        state: State,
        replay: Contents | None,
        rollout: Transition,
        key: PRNGKeyArray,
    ) -> tuple[State, Contents | None, Metrics]:
        acted_with = state.policy.normalizer
        state, observed = self._observe(row, state, rollout)
        shaped = self.shaping.apply(row, state.reward, rollout)
        state = self._absorb(learner, state, shaped)
        # Observations keep the statistics that they were acted on with.
        prepared = acted_with.observations_of(shaped)
        if not learner.needs_raw_rewards:
            prepared = state.policy.normalizer.rewards(prepared)
        arrays, metrics = self._call(learner, "update", state.arrays, prepared, key, row[PROGRESS])
        reward, of_reward = self.shaping.update(row, state.reward, rollout, key)
        return state.holding(arrays)._replace(reward=reward), replay, metrics | observed | of_reward

    def _observe(self, row: Row, state: State, rollout: Transition) -> tuple[State, Metrics]:
        reward, metrics = self.shaping.observe(row, state.reward, rollout)
        return state._replace(reward=reward), metrics

    def _absorb(self, learner: Learner, state: State, shaped: Transition) -> State:
        normalizer, returns, rounding = state.policy.normalizer.absorb(
            shaped, state.returns, state.rounding, learner.gamma
        )
        if self.is_normalizer_frozen:
            return state._replace(returns=returns)
        policy = Policy(state.policy.networks, normalizer)
        return state._replace(policy=policy, returns=returns, rounding=rounding)

    def _call(
        self, learner: Learner, method: str, arrays: LearnerArrays, *arguments: Any
    ) -> tuple[LearnerArrays, Metrics]:
        """Call a learner's method on the whole networks and state, and give back their arrays."""
        name = f"{type(learner).__name__}.{method}"
        match getattr(learner, method)(*self.skeleton.combine(arrays), *arguments):
            case (networks, state, Mapping() as metrics):
                updated = self.skeleton.arrays_of(name, (networks, state), arrays)
                return updated, {key: jnp.asarray(value) for key, value in metrics.items()}
        raise SettingError(f"{name} must return Update(networks, state, metrics).")

    def _if_finite(
        self, learner: Learner, state: State, updated: State, metrics: Metrics
    ) -> tuple[State, UpdateMetrics]:
        """The updated state, or the earlier one if something is not finite."""
        scalars = {name: jnp.float32(value) for name, value in metrics.items() if not value.ndim}
        samples = {name: value for name, value in metrics.items() if value.ndim}

        def guarded(state: State) -> State:
            return state.holding((None, None)) if learner.stays_finite else state

        finite = are_finite(metrics) & all_finite(guarded(updated))
        kept: State = where(finite, guarded(updated), guarded(state))
        if learner.stays_finite:
            kept = kept.holding(updated.arrays)
        return kept, UpdateMetrics(scalars, samples, finite)
