"""Memory for a store's contents: refusing what cannot fit, allocating it, and growing it.

A pool of frames of another length would compile the update again. So it starts long enough for
episodes of a single step, which on a CPU costs nothing until it is used. It grows only if
observations are not the stacks that they claim to be, or if there is no room for that length. On an
accelerator it starts at the length that was checked for.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.buffer_callback import buffer_callback

from rollwright.compilation.sharing import Shared, shared
from rollwright.errors import SettingError
from rollwright.maths.randomness import Stream, base_keys
from rollwright.memory import address_space_left, require_memory
from rollwright.replay.frames import Frames, Framing
from rollwright.replay.sampling import Parts
from rollwright.replay.store import Contents, Extras, Store
from rollwright.settings.hyperparameters import Hyperparameters, Static, with_row

_MOST_ROWS = 2**31 - 2**20  # slots are 32-bit integers
_SMALL = 2**24  # bytes that are quicker to clear than to set aside
_KEPT_BACK = 2**29  # of a limit, for the compiler's threads and the programs that are yet to come

FrameSizes = Sequence[Sequence[int] | None]
"""For each leaf of the observations, what a file declares of its frames."""


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Allocator:
    """Makes the contents of one store on one device."""

    store: Store
    parts: Parts
    seed: int
    device: Any

    def shapes(self, extras: Extras, n_envs: int, saved: FrameSizes | None = None) -> Contents:
        """The shapes of empty contents, if there is room for them."""
        store, plans = self.store, self._plans(n_envs, saved)
        most = _MOST_ROWS // (8 if any(plans) else store.planes)  # pools are longer, as are homes
        # More are too many even to work out their shapes.
        shown = dataclasses.replace(store, capacity=min(store.capacity, max(most, 1)))
        empty, inputs = self._empty(shown, extras, n_envs)
        shapes: Contents = jax.eval_shape(empty, *inputs)
        needed = size_of(shapes) * store.capacity // shown.capacity
        needed += size_of([plan and plan.shapes(plan.usual) for plan in plans])
        _require_room(needed, store, self.device)
        if store.capacity > most:
            raise SettingError(f"buffer_size can be at most {most:,}.")
        frames = tuple(plan and plan.shapes(plan.length(self.device, plans)) for plan in plans)
        return shapes._replace(frames=frames)

    def allocate(self, extras: Extras, n_envs: int, saved: FrameSizes | None = None) -> Contents:
        """Empty contents; or zeros, to fill from a file whose frames have the `saved` sizes."""
        if n_envs < 1:
            raise ValueError("its replay has no environments")
        pairs = zip(
            self._plans(n_envs, saved), self.shapes(extras, n_envs, saved).frames, strict=True
        )
        empty, (row, base_key) = self._empty(self.store, extras, n_envs)
        contents = empty(row, jax.device_put(base_key, self.device))
        pools = tuple(
            plan.allocate(self.device, len(frames.pool)) if plan and frames else None
            for plan, frames in pairs
        )
        return contents._replace(frames=pools)

    def _plans(self, n_envs: int, saved: FrameSizes | None) -> list["PoolPlan | None"]:
        framings, needs = self.store.framings, (self.store.capacity, n_envs)
        if saved is None:
            return [PoolPlan.new(each, *needs) if each else None for each in framings]
        pairs = zip(framings, saved, strict=True)
        return [PoolPlan.saved(each, *needs, sizes) if each else None for each, sizes in pairs]

    def _empty(
        self, store: Store, extras: Extras, n_envs: int
    ) -> tuple[Callable[..., Contents], Any]:
        """The compiled function that makes the contents, and its inputs."""
        parts = Hyperparameters(self.parts)
        inputs = parts.row(0.0), base_keys(self.seed, Stream.KEEP)[0]
        return functools.partial(_empty, store, extras, n_envs, parts.structure), inputs


@shared(4)
def _empty(
    store: Store, extras: Extras, n_envs: int, parts: Static[Parts], row: Any, base_key: Any
) -> Contents:
    return store.empty(with_row(parts, row), extras, n_envs, base_key)


def _require_room(size: int, store: Store, device: Any) -> None:
    what = f"A replay of {store.capacity:,} transitions"
    require_memory(size, what, "Lower buffer_size.", device=device)


def bytes_taken(contents: Contents) -> int:
    """The memory that they take. A pool takes its own as frames come."""
    unused = (
        (len(frames.pool) - int(frames.reached)) * frames.pool.shape[1] * frames.pool.itemsize
        for frames in filter(None, contents.frames)
    )
    return size_of(contents) - sum(unused)


def with_room(store: Store, contents: Contents, rows: int, device: Any) -> Contents:
    """The contents, with pools that are sure to take this many more rows."""
    frames = list(contents.frames)
    for leaf, needed in enumerate(np.asarray(_frames_needed(store, rows, contents)).tolist()):
        if (each := frames[leaf]) is not None and needed > len(each.pool):
            length = max(needed, len(each.pool) * 3 // 2)
            _require_room(size_of(each.pool) // len(each.pool) * length, store, device)
            frames[leaf] = _grown(each, length, device)
    return contents._replace(frames=tuple(frames))


_frames_needed = Shared(Store.frames_needed, static=2)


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
        """For frames whose sizes a file declares."""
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
        sixteenths = 16 * _reservable(needed, device) // needed  # coarse, so that programs recur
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


def _grown(frames: Frames, length: int, device: Any) -> Frames:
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


def _reservable(needed: int, device: Any) -> int:
    """The bytes that may be set aside, just in case, for arrays that are likely to use `needed`."""
    if device.platform != "cpu":  # where memory is taken only when it is first written
        return needed
    limited = [needed + (left - needed - _KEPT_BACK) // 2 for left in address_space_left()]
    return min([psutil.virtual_memory().total * 7 // 8, *limited])  # Linux refuses more than it has


def reserved(shape: Any, cleared: int, device: Any) -> jax.Array:
    """An array of this shape and type, with so many rows of zeros. The rest holds anything.

    `jnp.empty` writes zeros, and NumPy's memory is copied when it is donated. Only the result of
    a callback is both left alone by XLA and owned by it.
    """
    if device.platform != "cpu":
        return jnp.zeros(shape.shape, shape.dtype, device=device)
    if size_of(shape) <= _SMALL:
        return jax.device_put(np.zeros(shape.shape, shape.dtype), device, may_alias=False)

    def clear(context: Any, array: Any, rows: Any) -> None:
        np.asarray(array)[: int(np.asarray(rows))] = 0

    return buffer_callback(clear, shape)(jax.device_put(np.int32(cleared), device))
