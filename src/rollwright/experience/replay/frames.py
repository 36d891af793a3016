"""Observations stored once: rows hold pointers to frames.

Each transition adds its newest frame to the main ring. Every other frame is compared with those
that it should repeat, and goes to the spare ring if it does not: normally just the first frame
of an episode. So what is read is always what was written, whatever the environment does.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from rollwright.envs.stacking import Stacking
from rollwright.maths.layout import Leaf

_SPARE = np.int32(-(2**31))  # the sign of a pointer says which ring it is into


class Frames(NamedTuple):
    """One leaf's frames."""

    main: Array
    position: Int[Array, ""]
    """In `main`, of the oldest frame."""
    spare: Array
    """Its length is a power of two, so a count that wraps round still indexes it."""
    spent: Int[Array, ""]
    """How many spare frames have ever been written."""
    marks: Int[Array, " main"]
    """What `spent` was when each main frame was written."""
    latest: Int[Array, "envs depth"]
    """Pointers to each environment's latest next observation."""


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

    def empty(self, capacity: int, n_envs: int) -> Frames:
        """Room for `capacity` transitions, if episodes last 64 steps or more."""
        size, zero = math.prod(self.shape) // self.depth, jnp.int32(0)
        length = capacity + self.depth * n_envs  # the oldest rows point to frames before theirs
        return Frames(
            jnp.zeros((length, size), self.dtype),
            zero,
            jnp.zeros((2 ** (capacity // 64).bit_length(), size), self.dtype),
            zero,
            jnp.zeros(length, jnp.int32),
            jnp.zeros((n_envs, self.depth), jnp.int32),
        )

    def spare_needed(self, frames: Frames, rows: int) -> Int[Array, ""]:
        """How long the spare ring must be to take this many more rows, at worst."""
        return frames.spent - frames.marks[frames.position] + rows * (2 * self.depth - 1)

    def write(
        self, frames: Frames, going_on: Bool[Array, " envs"], observation: Array, successor: Array
    ) -> tuple[Frames, Int[Array, "envs depth"], Int[Array, "envs depth"]]:
        """Keep one transition's frames for each environment, and give pointers to them.

        `going_on` says where the observation is the environment's latest next observation.
        """
        now, after = self._split(observation), self._split(successor)
        repeats = jnp.pad((now[:, 1:] == now[:, :-1]).all(-1), [(0, 0), (1, 0)])
        shifted = (after[:, :-1] == now[:, 1:]).all(-1)
        new = jnp.concatenate([~going_on[:, None] & ~repeats, ~shifted], 1)
        numbers = (frames.spent + jnp.cumsum(new.ravel()) - 1).reshape(new.shape)
        places = jnp.where(new, numbers & (len(frames.spare) - 1), len(frames.spare))
        spare = frames.spare.at[places].set(jnp.concatenate([now, after[:, :-1]], 1), mode="drop")

        newest = (frames.position + np.arange(len(now), dtype=np.int32)) % len(frames.main)
        of_now, of_after = jnp.split(numbers | _SPARE, [self.depth], 1)
        of_now = jnp.where(going_on[:, None], frames.latest, of_now)
        of_after = jnp.column_stack([jnp.where(shifted, of_now[:, 1:], of_after), newest])
        frames = Frames(
            frames.main.at[newest].set(after[:, -1]),
            (newest[-1] + 1) % len(frames.main),
            spare,
            numbers[-1, -1] + 1,
            frames.marks.at[newest].set(frames.spent),
            of_after,
        )
        return frames, of_now, of_after

    def read(self, frames: Frames, pointers: Int[Array, "batch depth"]) -> Array:
        """The observations that these pointers make up."""
        main = frames.main[jnp.maximum(pointers, 0)]

        def with_spares() -> Array:
            spare = frames.spare[jnp.minimum(pointers, -1) & (len(frames.spare) - 1)]
            return jnp.where(pointers[..., None] < 0, spare, main)

        stack = jax.lax.cond((pointers < 0).any(), with_spares, lambda: main)
        if self.stacked_last and self.depth > 1:
            stack = stack.reshape(*pointers.shape, -1, self.shape[-1] // self.depth).swapaxes(1, 2)
        return stack.reshape(len(pointers), *self.shape)

    def _split(self, batch: Array) -> Array:
        if self.stacked_last and self.depth > 1:
            width = self.shape[-1] // self.depth
            batch = batch.reshape(len(batch), -1, self.depth, width).swapaxes(1, 2)
        return batch.reshape(len(batch), self.depth, -1)


def with_spare(frames: Frames, length: int) -> Frames:
    """The frames with a longer spare ring. Repeating the ring keeps every pointer right."""
    return frames._replace(spare=jnp.tile(frames.spare, (length // len(frames.spare), 1)))
