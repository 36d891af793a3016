"""From stored rows to a batch: draw, relabel, prepare, and sum n steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rollwright.experience.replay.assembly import Parts
from rollwright.experience.replay.goals import ACHIEVED, Goals
from rollwright.experience.replay.hindsight import Hindsight, new_goals, relabelled
from rollwright.experience.replay.store import Contents, Store
from rollwright.experience.transition import Batch, Transition
from rollwright.maths.trees import where_rows

Rework = Callable[[Transition], Transition]


class Sampling(NamedTuple):
    """How batches are made."""

    store: Store
    parts: Parts
    goals: Goals | None
    n_steps: int
    gamma: ArrayLike
    prepare: Rework = lambda rows: rows
    """Applied to raw rows of one step, after any relabelling."""

    def sample(self, contents: Contents, batch_size: int, key: PRNGKeyArray) -> Batch:
        """Draw a batch."""
        relabel: Rework = lambda rows: rows  # noqa: E731
        slots, weights = self.parts.sampler.draw(contents.sampler, contents.size, batch_size, key)
        if self.parts.hindsight is not None:
            relabel = self._relabeller(contents, slots, self.parts.hindsight, key)
        return self._summed(contents, slots, weights, lambda rows: self.prepare(relabel(rows)))

    def newest(self, contents: Contents, batch_size: int) -> Batch:
        """Each environment's latest transition, repeated to fill a batch. It may have no slot."""
        lanes = contents.lanes
        index = np.arange(batch_size) % len(lanes.step)
        rows = jax.tree.map(lambda column: column[index], lanes.newest).nested(self.store.spaces)
        return self._single_steps(rows, jnp.ones(batch_size), lanes.slots[0, index])

    def trajectories(self, contents: Contents, count: int, key: PRNGKeyArray) -> Batch:
        """Stretches of episodes, padded to `n_steps` with rows of no weight. Time comes first.

        The sampler draws a row, and its trajectory is the piece of the episode that it lies in;
        or, if a keeper has broken the order, its successors. A row that more draws lead to gets
        less weight, so that all count alike, as when whole trajectories are drawn uniformly.
        """
        store, time = self.store, jnp.arange(self.n_steps)[:, None]
        slots, weights = self.parts.sampler.draw(contents.sampler, contents.size, count, key)
        step = contents.places[slots, 1]
        offsets = time - step % self.n_steps if self.parts.in_order else time + 0 * step
        others, real = jax.vmap(lambda steps: store.away(contents, slots, steps))(offsets)
        ways = real.sum(0) if self.parts.in_order else jnp.minimum(step + time + 1, self.n_steps)
        rows = store.read(contents, jnp.where(real, others, slots).ravel())
        rows = jax.tree.map(lambda column: column.reshape(*real.shape, *column.shape[1:]), rows)
        return self._single_steps(rows, real * weights / ways, slots)

    def _single_steps(self, raw: Transition, weights: Array, slots: Array) -> Batch:
        rows = self.prepare(raw)
        return Batch(*rows, jnp.where(rows.terminated, 0.0, self.gamma), weights, slots)

    def _relabeller(
        self, contents: Contents, slots: Array, hindsight: Hindsight, key: PRNGKeyArray
    ) -> Rework:
        store, goals = self.store, self.goals
        assert goals is not None
        episode, step, _ = contents.places[slots].T
        length = contents.lengths[episode & (len(contents.lengths) - 1)]
        after = jnp.maximum(length - step - 1, 0)
        chosen, offsets = new_goals(hindsight, step, after, jax.random.fold_in(key, 1))
        others, found = store.away(contents, slots, offsets)
        goal = store.read(contents, jnp.where(found, others, slots)).next_observation[ACHIEVED]
        return lambda rows: where_rows(chosen, relabelled(rows, goal, goals), rows)

    def _summed(
        self,
        contents: Contents,
        slots: Int[Array, " batch"],
        weights: Float[Array, " batch"],
        rework: Rework,
    ) -> Batch:
        first = last = rework(self.store.read(contents, slots))
        reward, discount = first.reward, jnp.full(len(slots), self.gamma, jnp.float32)
        going, reached = ~first.ended, slots
        for steps in range(1, self.n_steps):  # XLA drops the reading of fields that go unused
            later, found = self.store.away(contents, slots, steps)
            row, going = rework(self.store.read(contents, later)), going & found
            reward += jnp.where(going, discount * row.reward, 0.0)
            discount = jnp.where(going, discount * self.gamma, discount)
            going, reached = going & ~row.ended, jnp.where(going, later, reached)
        if self.n_steps > 1:
            last = rework(self.store.read(contents, reached))
        extras = dict(first.extras)
        if "next_action_mask" in extras:
            extras["next_action_mask"] = last.extras["next_action_mask"]
        return Batch(
            first.observation,
            first.action,
            reward,
            last.next_observation,
            last.terminated,
            last.truncated,
            extras,
            jnp.where(last.terminated, 0.0, discount),
            weights,
            slots,
        )
