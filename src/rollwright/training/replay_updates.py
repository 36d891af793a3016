"""A replay learner's round: the gradient steps that are due, on batches from the store."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.learners.base import ReplayLearner
from rollwright.learners.optimizer import Metrics
from rollwright.maths.randomness import branch
from rollwright.maths.trees import polyak, typed_like, where, where_rows, zeros
from rollwright.replay.sampling import Sampling
from rollwright.replay.store import Contents
from rollwright.settings.hyperparameters import with_traced
from rollwright.settings.off_policy import MetaReplay
from rollwright.training.finite import are_finite
from rollwright.transition import Batch, Transition

Step = Callable[[ReplayLearner, Any, Batch, PRNGKeyArray], tuple[Any, Metrics]]
"""A learner's `update`, on the arrays of its networks and state."""

_KEYS_IN_A_STEP = 8  # one for sampling, and the rest for the learner to branch into


class Backlog(NamedTuple):
    """What has been collected since the last gradient steps were due."""

    steps: Int[Array, ""]
    episodes: Int[Array, ""]


def due(
    learner: ReplayLearner, backlog: Backlog, rollout: Transition, warm_up: Array
) -> tuple[Int[Array, ""], Backlog]:
    """How many gradient steps follow this rollout, and the backlog after them."""
    steps = backlog.steps + rollout.reward.size
    episodes = backlog.episodes + rollout.ended.sum(dtype=jnp.int32)
    is_due = isinstance(learner.train_freq, int) or episodes >= learner.train_freq[0]
    count = steps if learner.gradient_steps < 0 else learner.gradient_steps
    count = jnp.where(is_due & (rollout.reward.size > warm_up), count, 0)
    return count, Backlog(jnp.where(is_due, 0, steps), jnp.where(is_due, 0, episodes))


class _Progress(NamedTuple):
    arrays: Any
    sampler: Any
    taken: Int[Array, ""]
    metrics: Metrics
    """Sums of the scalars, and the latest of the rest."""
    sound: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class ReplayUpdates:
    """Gradient steps on batches from a store."""

    learner: ReplayLearner
    sampling: Sampling
    step: Step
    online: bool
    """Whether an environment has just given the store its newest transitions."""

    @property
    def _meta(self) -> MetaReplay | None:
        return getattr(self.learner, "mer", None) if self.online else None

    def run(
        self, arrays: Any, contents: Contents, count: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Any, Contents, Metrics]:
        """Take `count` steps, or stop at one that is not sound. Scalar metrics are means."""
        sampler = self.sampling.parts.sampler

        @jax.jit  # so that finding the shapes of its metrics does not trace it a second time
        def once(arrays: Any, state: Any, index: Array) -> tuple[Any, Any, Metrics, Array]:
            keys = branch(key, index * _KEYS_IN_A_STEP), branch(key, index * _KEYS_IN_A_STEP + 1)
            learner, batch = self.learner, self._batch(contents._replace(sampler=state), keys[0])
            if self._meta is not None:
                is_newest = index == jax.random.randint(key, (), 0, count, jnp.int32)
                learner, batch = self._perhaps_newest(is_newest, self._meta, contents, batch)
            arrays, metrics = self.step(learner, arrays, batch, keys[1])
            sound = are_finite(metrics)
            if "errors" in metrics:
                errors = jnp.where(sound, metrics["errors"], 1.0)
                state = typed_like(state, sampler.learned(state, batch.slot, errors))
            return arrays, state, {**metrics, "slots": batch.slot}, sound

        def advance(before: _Progress) -> _Progress:
            arrays, state, metrics, sound = once(before.arrays, before.sampler, before.taken)
            totals = {
                name: value if value.ndim else before.metrics[name] + value
                for name, value in metrics.items()
            }
            return _Progress(arrays, state, before.taken + 1, totals, sound)

        zero = jnp.zeros((), jnp.int32)
        shapes = jax.eval_shape(once, arrays, contents.sampler, zero)[2]
        end = jax.lax.while_loop(
            lambda now: (now.taken < count) & now.sound,
            advance,
            _Progress(arrays, contents.sampler, zero, zeros(shapes), jnp.array(True)),
        )
        metrics = {
            name: value if value.ndim else value / jnp.maximum(end.taken, 1)
            for name, value in end.metrics.items()
        }
        networks, state = end.arrays
        if self._meta is not None:
            share = jnp.where(count > 0, self._meta.meta_rate, 1.0)
            networks = polyak(arrays[0], networks, share)
        contents = contents._replace(sampler=end.sampler)
        return (networks, state), contents, {**metrics, "n_updates": end.taken}

    def _batch(self, contents: Contents, key: PRNGKeyArray) -> Batch:
        size = self.learner.batch_size
        if self.learner.learns_from_trajectories:
            return self.sampling.trajectories(contents, size, key)
        batch = self.sampling.sample(contents, size, key)
        if not (self.online and self.learner.include_newest):
            return batch
        leading = jnp.arange(size) < len(contents.lanes.step)
        return where_rows(leading, self.sampling.newest(contents, size), batch)

    def _perhaps_newest(
        self, is_newest: Array, meta: MetaReplay, contents: Contents, batch: Batch
    ) -> tuple[ReplayLearner, Batch]:
        """Meta-experience replay's one step on the newest transitions alone, at a higher rate."""
        learner: Any = self.learner
        rate = learner.learning_rate * jnp.where(is_newest, meta.newest_boost, 1.0)
        newest = self.sampling.newest(contents, learner.batch_size)
        return with_traced(learner, learning_rate=rate), where(is_newest, newest, batch)
