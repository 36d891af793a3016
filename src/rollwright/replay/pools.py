"""The host's side of a leaf's frames: how long their pool is, and allocating it.

A pool of another length would compile the update again. So it starts long enough for episodes of
a single step, which on a CPU costs nothing until it is used. It grows only if observations are not
the stacks that they claim to be, or if there is no room for that length.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.replay.frames import Frames, Framing
from rollwright.replay.room import reservable, reserved, size_of


def rows_at_once(capacity: int, n_envs: int = 1) -> int:
    """How many transitions a full pool can always take, whatever their frames."""
    return max(64 * n_envs, capacity // 512)


class PoolPlan(NamedTuple):
    """The sizes of one leaf's `Frames`."""

    framing: Framing
    n_envs: int
    marks: int
    homes: int
    reached: int = 0

    @classmethod
    def new(cls, framing: Framing, capacity: int, n_envs: int) -> "PoolPlan":
        """For a store that holds nothing."""
        plan = cls(framing, n_envs, framing.marks_for(capacity, n_envs), 0)
        return plan._replace(homes=_power_of_two(plan._longest))

    @classmethod
    def saved(cls, framing: Framing, capacity: int, n_envs: int, sizes: Any) -> "PoolPlan":
        """For frames whose `sizes_of` a file declares."""
        plan = cls(framing, n_envs, *map(int, sizes))
        fits = framing.marks_for(capacity, n_envs) <= plan.marks <= plan.homes < 2**31
        if not (fits and 0 <= plan.reached <= plan.homes == _power_of_two(plan.homes)):
            raise ValueError("its replay's frames do not fit its rows")
        return plan

    @property
    def usual(self) -> int:
        """The frames of a full store, if episodes last 64 steps."""
        return max(self.marks + self.marks // 64, self.reached)

    @property
    def _headroom(self) -> int:
        return self.framing.most_frames(rows_at_once(self.marks, self.n_envs))

    @property
    def _longest(self) -> int:
        """An episode adds its first frame, and perhaps a blank one that pads the stack."""
        return (1 + min(self.framing.depth, 2)) * (self.marks + self.n_envs) + self._headroom

    @property
    def _shortest(self) -> int:
        return self.usual + self._headroom

    def length(self, device: Any, among: Sequence["PoolPlan | None"]) -> int:
        """Of the pool on this device, whose room it shares with all that it is `among`."""
        needed = sum(size_of(each.shapes(each._shortest).pool) for each in among if each)
        sixteenths = 16 * reservable(needed, device) // needed  # coarse, so that programs recur
        affordable = self._shortest * sixteenths // 16
        return min(max(min(affordable, self._longest), self._shortest), self.homes)

    def shapes(self, length: int) -> Frames:
        """With a pool of this length."""
        framing, envs = self.framing, self.n_envs
        pointers = [(envs, framing.depth), (framing.most_frames(envs),)]
        counts = [(), (), (self.homes,), (self.marks,), (), *pointers]
        pool = jax.ShapeDtypeStruct((length, framing.size), framing.dtype)
        return Frames._make([pool, *(jax.ShapeDtypeStruct(shape, np.int32) for shape in counts)])

    def allocate(self, device: Any, length: int) -> Frames:
        """Empty frames. The pool holds zeros as far as it is `reached`."""
        pool, *counts, vacant = self.shapes(length)
        zeros = [np.zeros(each.shape, np.int32) for each in counts]
        small = jax.device_put(
            [*zeros, np.arange(vacant.size, dtype=np.int32)], device, may_alias=False
        )
        return Frames(reserved(pool, self.reached, device), *small)


def sizes_of(frames: Frames) -> Sequence[int]:
    """What a file must declare. The pool's length is not among it, since it suits one machine."""
    return [len(frames.marks), len(frames.homes), int(frames.reached)]


def is_consistent(frames: Frames, pointers: Sequence[Any]) -> bool:
    """Whether the counts agree, and these pointers and its own are to places that were reached."""
    reached, live = int(frames.reached), np.asarray(frames.spent) - np.asarray(frames.marks)
    places = [(each, max(reached, 1)) for each in (*pointers, frames.homes, frames.latest)]
    places += [(frames.vacant, reached + len(frames.vacant)), (live, reached + 1)]
    places += [(frames.position, len(frames.marks))]
    return all(np.asarray(each).view(np.uint32).max() < end for each, end in places)


def grown(frames: Frames, length: int, device: Any) -> Frames:
    """The frames with a longer pool."""
    shape = jax.ShapeDtypeStruct((length, frames.pool.shape[1]), frames.pool.dtype)
    repeats = max(_power_of_two(length) // len(frames.homes), 1)  # keeps each number's entry
    pool = _starting_with(reserved(shape, 0, device), frames.pool)
    return frames._replace(pool=pool, homes=jnp.tile(frames.homes, repeats))


@functools.partial(jax.jit, donate_argnums=0)
def _starting_with(pool: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(pool, start, (0, 0))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
