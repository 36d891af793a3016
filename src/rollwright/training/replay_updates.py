"""Learning from replay, as pure functions: store a rollout, and take the gradient steps due."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from rollwright.compilation import devices
from rollwright.compilation.sharing import shared
from rollwright.errors import SettingError
from rollwright.learners.base import ReplayLearner, Round
from rollwright.maths.randomness import as_key, branch
from rollwright.maths.trees import typed_like, when, where, where_rows, zeros
from rollwright.replay.hindsight import Goals
from rollwright.replay.sampling import Sampling
from rollwright.replay.store import Contents, Store
from rollwright.settings.hyperparameters import IDLE, PROGRESS, STORED, WARM_UP, with_row
from rollwright.training.functions import (
    AgentFunctions,
    Backlog,
    LearnerArrays,
    Metrics,
    Row,
    State,
    UpdateMetrics,
    are_finite,
)
from rollwright.training.raw_rows import SCALES, Scales
from rollwright.transition import Batch, Transition

_KEYS_IN_A_STEP = 8  # one for sampling, and the rest for the learner to branch into
_OFFLINE_BLOCK = 10


class _Trained(NamedTuple):
    """All that a gradient step changes."""

    learner: LearnerArrays
    reward: Any
    sampler: Any


class _Carry(NamedTuple):
    trained: _Trained
    taken: Int[Array, ""]
    totals: Array
    """Of the scalar metrics. XLA would hand the setting up of many scalars to another thread."""
    samples: Metrics
    """The latest of the other metrics."""
    finite: Bool[Array, ""]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayFunctions(AgentFunctions):
    """For a `ReplayLearner`. A round is the gradient steps that follow one rollout."""

    store: Store
    goals: Goals | None

    def has_room(self, replay: Contents | None, rows: int) -> Bool[Array, ""] | bool:
        assert replay is not None
        learner: Any = self.learner.value
        has_frames = any(self.store.framings) and learner.stores_steps
        return self.store.has_room(replay, rows) if has_frames else True

    def _learn(
        self, learner: Any, row: Row, state: State, replay: Any, rollout: Transition, key: Array
    ) -> tuple[State, Contents, Metrics]:
        extras = dict(rollout.extras)
        scales: Any = extras.pop(SCALES, None)
        rollout = rollout._replace(extras=extras)
        unstored = row[STORED].astype(jnp.int32), learner.rollout_length
        if learner.stores_steps:
            replay = self.store.extend(replay, learner.replay, rollout, *unstored)
        state, observed = self._observe(row, state, rollout)
        state = self._absorb(learner, state, self.shaping.apply(row, state.reward, rollout))
        progress = row[PROGRESS]
        start, paced = self._call(
            learner, "after_steps", state.arrays, rollout.reward.size, progress
        )
        count, backlog = _due(learner, state.backlog, rollout, jnp.maximum(row[WARM_UP], row[IDLE]))
        state = state.holding(start)._replace(backlog=backlog)
        block = learner.gradient_steps if learner.gradient_steps >= 0 else rollout.reward.size
        state, replay, metrics = self._steps(
            learner, None, row, state, replay, count, block, key, scales
        )

        def after_round(arrays: LearnerArrays) -> LearnerArrays:
            networks, _ = self.skeleton.combine(start)
            result = learner.after_round(*self.skeleton.combine(arrays), progress, networks)
            return self.skeleton.arrays_of(f"{type(learner).__name__}.after_round", result, arrays)

        had_round = (count > 0) & are_finite(metrics)
        if not _are_same(after_round(state.arrays), state.arrays):  # a branch has a cost
            state = state.holding(when(had_round, after_round, state.arrays))
        if (forgets := learner.forgets(state.learner)) is not None:
            if jnp.shape(forgets) or jnp.result_type(forgets).kind != "b":
                raise SettingError(
                    f"{type(learner).__name__}.forgets must return one flag, or None."
                )
            replay = self.store.emptied(replay, learner.replay, had_round & forgets)
        return state, replay, metrics | paced | observed

    @shared(2, donated=(2,))
    def train_offline(
        self,
        method: str,
        row: Row,
        state: State,
        replay: Contents,
        count: Int[Array, ""],
        key_words: UInt32[Array, "2"],
        scales: Scales | None,
    ) -> tuple[State, Contents, UpdateMetrics]:
        """Take gradient steps on the replay as it is, with this method of the learner."""
        learner: Any = with_row(self.learner, row)
        key = as_key(key_words)
        updated, replay, metrics = self._steps(
            learner, method, row, state, replay, count, _OFFLINE_BLOCK, key, scales
        )
        kept, reported = self._if_finite(learner, state, updated, metrics)
        return kept, replay, reported

    def _steps(
        self,
        learner: ReplayLearner,
        offline_method: str | None,
        row: Row,
        state: State,
        replay: Contents,
        count: Int[Array, ""],
        block: int,
        key: PRNGKeyArray,
        scales: Scales | None,
    ) -> tuple[State, Contents, Metrics]:
        """Take `count` gradient steps, or stop at one that is not finite. Scalars are means.

        An accelerator asks the host whether to go on only once in a `block` of steps.
        """
        size, sampler, normalizer = (
            learner.batch_size,
            learner.replay.sampler,
            state.policy.normalizer,
        )

        @jax.jit  # so that finding the shapes of its metrics does not trace it a second time
        def step(before: _Trained, index: Array) -> tuple[_Trained, Metrics, Array]:
            def prepare(rows: Transition) -> Transition:
                rows = self.shaping.apply(row, before.reward, rows)
                if scales is not None:
                    return scales.applied(self.spaces.observation, rows)
                return normalizer.rewards(normalizer.observations_of(rows))

            sampling = Sampling(
                self.store, learner.replay, self.goals, learner.n_steps, learner.gamma, prepare
            )
            draw = sampling.trajectories if learner.learns_from_trajectories else sampling.sample
            if learner.sequences is not None:
                draw = functools.partial(sampling.sequences, *learner.sequences)
            sample_key, update_key = (branch(key, index * _KEYS_IN_A_STEP + i) for i in (0, 1))
            batch, raw = draw(replay._replace(sampler=before.sampler), size, sample_key)
            stepping = learner
            if offline_method is None:
                round = Round(index, count, key, lambda: sampling.newest(replay, size))
                stepping, batch = _online(learner, batch, round, len(replay.lanes.step))
            arrays, metrics = self._call(
                stepping,
                offline_method or "update",
                before.learner,
                batch,
                update_key,
                row[PROGRESS],
            )
            reward, of_reward = self.shaping.update(row, before.reward, raw, update_key)
            metrics |= of_reward
            finite, priorities = are_finite(metrics), before.sampler
            if "errors" in metrics:
                errors = jnp.where(finite, metrics["errors"], 1.0)
                priorities = typed_like(priorities, sampler.learned(priorities, batch.slot, errors))
            return _Trained(arrays, reward, priorities), {**metrics, "slots": batch.slot}, finite

        def advance(before: _Carry) -> _Carry:
            trained, metrics, finite = step(before.trained, before.taken)
            totals = before.totals + jnp.array([metrics.pop(name) for name in scalars], jnp.float32)
            return _Carry(trained, before.taken + 1, totals, metrics, finite)

        def goes_on(now: _Carry) -> Bool[Array, ""]:
            return (now.taken < count) & now.finite

        def advance_a_block(before: _Carry) -> _Carry:
            return jax.lax.fori_loop(
                0, block, lambda _, now: where(goes_on(now), advance(now), now), before
            )

        start, zero = _Trained(state.arrays, state.reward, replay.sampler), jnp.zeros((), jnp.int32)
        _, shapes, _ = jax.eval_shape(step, start, zero)
        scalars = [name for name in shapes if not shapes[name].ndim]
        samples = zeros({name: shape for name, shape in shapes.items() if shape.ndim})
        end = jax.lax.while_loop(
            goes_on,
            advance_a_block if block > 1 and devices.on_accelerator() else advance,
            _Carry(start, zero, jnp.zeros(len(scalars), jnp.float32), samples, jnp.array(True)),
        )
        means = end.totals / jnp.maximum(end.taken, 1)
        metrics = end.samples | dict(zip(scalars, means, strict=True))
        state = state.holding(end.trained.learner)._replace(reward=end.trained.reward)
        return (
            state,
            replay._replace(sampler=end.trained.sampler),
            {**metrics, "n_updates": end.taken},
        )


def _due(
    learner: ReplayLearner, backlog: Backlog | None, rollout: Transition, warm_up: Array
) -> tuple[Int[Array, ""], Backlog]:
    """How many gradient steps follow this rollout, and the backlog after them."""
    assert backlog is not None
    steps = backlog.steps + rollout.reward.size
    episodes = backlog.episodes + rollout.ended.sum(dtype=jnp.int32)
    is_due = isinstance(learner.train_freq, int) or episodes >= learner.train_freq[0]
    count = steps if learner.gradient_steps < 0 else learner.gradient_steps
    count = jnp.where(is_due & (rollout.reward.size > warm_up), count, 0)
    return count, Backlog(jnp.where(is_due, 0, steps), jnp.where(is_due, 0, episodes))


def _online(
    learner: ReplayLearner, batch: Batch, round: Round, n_envs: int
) -> tuple[ReplayLearner, Batch]:
    """The learner and the batch of a gradient step that follows new transitions."""
    if learner.include_newest and not learner.learns_from_trajectories:
        batch = where_rows(jnp.arange(learner.batch_size) < n_envs, round.newest(), batch)
    match learner.before_update(batch, round):
        case (ReplayLearner() as stepping, Batch() as chosen):
            return stepping, chosen
    raise SettingError(f"{type(learner).__name__}.before_update must return a learner and a Batch.")


def _are_same(these: Any, those: Any) -> bool:
    """Whether two pytrees hold the very same arrays."""
    return jax.tree.all(jax.tree.map(lambda this, that: this is that, these, those))
