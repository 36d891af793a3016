"""A replay learner's update: store the rollout, then take the gradient steps that are due."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.experience.replay.sampling import Sampling
from rollwright.experience.replay.store import Contents
from rollwright.experience.transition import Batch, Transition
from rollwright.learners.replaying import ReplayLearner
from rollwright.maths.randomness import branch
from rollwright.training.soundness import is_sound

Metrics = dict[str, Array]
Step = Callable[[Any, Batch, PRNGKeyArray], tuple[Any, Metrics]]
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
    steps, episodes = backlog.steps + rollout.reward.size, backlog.episodes + rollout.ended.sum()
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
class Rehearsal:
    """Gradient steps on batches from a store."""

    sampling: Sampling
    batch_size: int
    step: Step

    def run(
        self, arrays: Any, contents: Contents, count: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Any, Contents, Metrics]:
        """Take `count` steps, or stop at one that is not sound. Scalar metrics are means."""
        sampler = self.sampling.parts.sampler

        @jax.jit  # so that finding the shapes of its metrics does not trace it a second time
        def once(arrays: Any, state: Any, index: Array) -> tuple[Any, Any, Metrics, Array]:
            keys = branch(key, index * _KEYS_IN_A_STEP), branch(key, index * _KEYS_IN_A_STEP + 1)
            batch = self.sampling.sample(contents._replace(sampler=state), self.batch_size, keys[0])
            arrays, metrics = self.step(arrays, batch, keys[1])
            sound = is_sound(metrics)
            if "errors" in metrics:
                state = sampler.learned(state, batch.slot, jnp.where(sound, metrics["errors"], 1.0))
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
        zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)
        end = jax.lax.while_loop(
            lambda now: (now.taken < count) & now.sound,
            advance,
            _Progress(arrays, contents.sampler, zero, zeros, jnp.array(True)),
        )
        metrics = {
            name: value if value.ndim else value / jnp.maximum(end.taken, 1)
            for name, value in end.metrics.items()
        }
        return end.arrays, contents._replace(sampler=end.sampler), {**metrics, "epochs": end.taken}
