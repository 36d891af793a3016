"""Observations stored once: rows hold pointers into a pool of frames.

Each frame of a transition is compared with the one that it should repeat, and goes to the pool if
it does not: normally just the newest, and the first of an episode. So what is read is always what
was written, whatever the environment does.

Frames die in the order that they were written, and their places are used again before any new
one. So only as much of the pool is ever touched as the live frames need.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from rollwright.envs.host.wrappers import Stacking
from rollwright.maths.layout import Leaf


class Frames(NamedTuple):
    """One leaf's frames. Counts of frames may wrap round, since only their differences matter."""

    pool: Array
    reached: Int[Array, ""]
    """How many places of the pool have been used. The rest hold anything."""
    spent: Int[Array, ""]
    """How many frames have ever been written."""
    homes: Int[Array, " frames"]
    """The places of the latest frames, by their number modulo its length, a power of two."""
    marks: Int[Array, " marks"]
    """What `spent` was before each of the latest transitions."""
    position: Int[Array, ""]
    """In `marks`, of the oldest. Frames from before that are dead."""
    latest: Int[Array, "envs depth"]
    """Pointers to each environment's latest next observation."""
    vacant: Int[Array, " most"]
    """The places for the next step's frames. Found beforehand, so that writing comes first."""


@dataclasses.dataclass(frozen=True)
class Framing:
    """Pure functions of the `Frames` of one leaf."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    depth: int
    stacked_last: bool

    @classmethod
    def of(cls, leaf: Leaf, stacking: Stacking) -> "Framing":
        """Frames as this stacking makes them, or whole observations if it does not fit."""
        last = stacking.is_last(leaf)
        fits = leaf.shape and leaf.shape[-1 if last else 0] % stacking.depth == 0
        return cls(leaf.shape, leaf.stored_dtype, stacking.depth if fits else 1, last)

    @property
    def size(self) -> int:
        """The numbers in a frame."""
        return math.prod(self.shape) // self.depth

    def marks_for(self, capacity: int, n_envs: int) -> int:
        """Of how many transitions the frames must live: the oldest rows point to earlier ones."""
        return capacity + self.depth * n_envs

    def most_frames(self, rows: int) -> int:
        """How many frames this many transitions can add."""
        return 2 * self.depth * rows

    def needed(self, frames: Frames, rows: int) -> Int[Array, ""]:
        """How long the pool must be, to be sure of taking this many more transitions."""
        return frames.spent - frames.marks[frames.position] + self.most_frames(rows)

    def for_envs(self, frames: Frames, n_envs: int) -> Frames:
        """The frames, ready for new episodes in this many environments."""
        return self._with_vacant(frames._replace(latest=jnp.zeros((n_envs, self.depth), jnp.int32)))

    def write(
        self, frames: Frames, going_on: Bool[Array, " envs"], observation: Array, successor: Array
    ) -> tuple[Frames, Int[Array, "envs depth"], Int[Array, "envs depth"]]:
        """Keep one transition's frames for each environment, and give pointers to them.

        `going_on` says where the observation is the environment's latest next observation.
        """
        now, after = self._split(observation), self._split(successor)
        repeats = jnp.pad(same_bits(now[:, 1:], now[:, :-1]), [(0, 0), (1, 0)])
        shifted = jnp.pad(same_bits(after[:, :-1], now[:, 1:]), [(0, 0), (0, 1)])
        new = jnp.concatenate([~going_on[:, None] & ~repeats, ~shifted], 1)
        order = jnp.cumsum(new.ravel(), dtype=jnp.int32).reshape(new.shape) - 1
        places, count = frames.vacant[order], order[-1, -1] + 1

        of_now = jnp.where(going_on[:, None], frames.latest, places[:, : self.depth])
        of_after = jnp.where(shifted, jnp.roll(of_now, -1, 1), places[:, self.depth :])
        numbers = (frames.spent + order) & (len(frames.homes) - 1)
        marked = (frames.position + np.arange(len(now), dtype=np.int32)) % len(frames.marks)

        def put(table: Array, index: Array, values: Array) -> Array:
            return table.at[jnp.where(new, index, len(table))].set(values, mode="drop")

        frames = frames._replace(
            pool=put(frames.pool, places, jnp.concatenate([now, after], 1)),
            reached=jnp.maximum(frames.reached, places[-1, -1] + 1),
            spent=frames.spent + count,
            homes=put(frames.homes, numbers, places),
            marks=frames.marks.at[marked].set(frames.spent),
            position=(marked[-1] + 1) % len(frames.marks),
            latest=of_after,
        )
        return self._with_vacant(frames), of_now, of_after

    def _with_vacant(self, frames: Frames) -> Frames:
        reused = frames.spent - frames.reached  # every frame took a new place, or a dead one's
        dead = frames.marks[frames.position] - reused
        order = np.arange(self.most_frames(len(frames.latest)), dtype=np.int32)
        homes = frames.homes[(reused + order) & (len(frames.homes) - 1)]
        return frames._replace(vacant=jnp.where(order < dead, homes, frames.reached + order - dead))

    def read(self, frames: Frames, pointers: Int[Array, "batch depth"]) -> Array:
        """The observations that these pointers make up."""
        stack = frames.pool.at[pointers].get(mode="clip")
        if self.stacked_last and self.depth > 1:
            stack = stack.reshape(*pointers.shape, -1, self.shape[-1] // self.depth).swapaxes(1, 2)
        return stack.reshape(len(pointers), *self.shape)

    def _split(self, batch: Array) -> Array:
        if self.stacked_last and self.depth > 1:
            width = self.shape[-1] // self.depth
            batch = batch.reshape(len(batch), -1, self.depth, width).swapaxes(1, 2)
        return batch.reshape(len(batch), self.depth, -1)


def same_bits(first: Array, second: Array) -> Bool[Array, "*batch"]:
    """Along the last axis. On a CPU, this is three times as fast as reducing booleans."""
    unsigned = np.dtype(f"u{first.dtype.itemsize}")
    left, right = (jax.lax.bitcast_convert_type(each, unsigned) for each in (first, second))
    return (left ^ right).max(-1) == 0
