"""The host's side of a store: allocating it, growing it, and moving rows in and out in bulk."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import Shared, shared
from rollwright.envs.precision import is_low_bits
from rollwright.envs.stacking import Stacking
from rollwright.envs.values import Array
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys
from rollwright.replay.frames import Framing
from rollwright.replay.pools import PoolPlan, grown, is_consistent, rows_at_once, sizes_of
from rollwright.replay.room import require_room, size_of
from rollwright.replay.sampling import Parts
from rollwright.replay.store import Contents, Extras, Store
from rollwright.settings.hyperparameters import Hyperparameters, Static, with_numbers
from rollwright.transition import Transition

_BLOCK_BYTES = 2**24  # moved at once
_MOST_ROWS = 2**31 - 2**20  # slots are 32-bit integers


def plan_store(
    spaces: Spaces, capacity: int, parts: Parts, n_steps: int, stacking: Stacking, once: bool | None
) -> Store:
    """The layout for these needs. `once` is SB3's `optimize_memory_usage`."""
    if once and not parts.in_order:
        raise SettingError(
            "optimize_memory_usage shares observations between neighbours, which "
            f"{type(parts.keeper).__name__} would overwrite. Leave one of them out."
        )
    framings = tuple(
        Framing.of(leaf, stacking)
        if parts.in_order and (leaf.dtype == np.uint8 and leaf.size > 64 if once is None else once)
        else None
        for leaf in spaces.observation.leaves
    )
    return Store(spaces, capacity, framings, 1 if parts.in_order else n_steps)


class Run(NamedTuple):
    """Rows to offer as one environment's, by leaf."""

    rows: Transition
    follows: Array
    """Whether each is the successor of the row before it."""


class Shelf:
    """Holds a store's contents. They are allocated at the first write, which shows the extras."""

    def __init__(self, store: Store, parts: Parts, seed: int, device: Any) -> None:
        self.store, self.parts, self.seed, self.device = store, parts, seed, device
        self.contents: Contents | None = None
        self.writer: object = None
        """Whoever's episodes the open ones are."""
        self._numbers = Hyperparameters(parts)

    def use(self, parts: Parts) -> None:
        """Go on with other parts that suit the store."""
        is_same = type(parts.sampler) is type(self.parts.sampler)
        self.parts, self._numbers = parts, Hyperparameters(parts)
        if self.contents is not None and not is_same:
            self.restart_sampler()

    def __len__(self) -> int:
        return 0 if self.contents is None else int(self.contents.size)

    @property
    def offered(self) -> int:
        """How many rows it was ever offered."""
        high, low = (0, 0) if self.contents is None else np.asarray(self.contents.offered).tolist()
        return high << 32 | low

    @property
    def filled(self) -> Contents:
        """The contents, once there are any."""
        assert self.contents is not None
        return self.contents

    def numbers_at(self, progress: float) -> tuple[Static[Parts], Array]:
        """The parts as compiled functions take them."""
        return self._numbers.structure, self._numbers.at(np.array([1.0 - progress]))[0]

    @property
    def nbytes(self) -> int:
        """The memory that the contents have taken."""
        frames = filter(None, () if self.contents is None else self.contents.frames)
        unused = (
            (len(f.pool) - int(f.reached)) * f.pool.shape[1] * f.pool.itemsize for f in frames
        )
        return size_of(self.contents) - sum(unused)

    def shapes(self, extras: Extras, n_envs: int) -> Contents:
        """The shapes of empty contents, if there is room for them."""
        return self._checked_shapes(extras, n_envs, self._plans(n_envs))

    def _plans(self, n_envs: int, saved: Sequence[Any] | None = None) -> list[PoolPlan | None]:
        framings, needs = self.store.framings, (self.store.capacity, n_envs)
        if saved is None:
            return [PoolPlan.new(each, *needs) if each else None for each in framings]
        pairs = zip(framings, saved, strict=True)
        return [PoolPlan.saved(each, *needs, sizes) if each else None for each, sizes in pairs]

    def _checked_shapes(
        self, extras: Extras, n_envs: int, plans: Sequence[PoolPlan | None]
    ) -> Contents:
        store = self.store
        most = _MOST_ROWS // (8 if any(plans) else store.planes)  # pools are longer, as are homes
        # More are too many even to work out their shapes.
        shown = dataclasses.replace(store, capacity=min(store.capacity, max(most, 1)))
        *owner, numbers, origin = self._recipe(extras, n_envs)
        shapes: Contents = jax.eval_shape(functools.partial(_empty, shown, *owner), numbers, origin)
        needed = size_of(shapes) * store.capacity // shown.capacity
        needed += size_of([each and each.shapes(each.usual) for each in plans])
        require_room(needed, store.capacity, self.device)
        if store.capacity > most:
            raise SettingError(f"buffer_size can be at most {most:,}.")
        frames = tuple(each and each.shapes(each.length(self.device, plans)) for each in plans)
        return shapes._replace(frames=frames)

    def _recipe(self, extras: Extras, n_envs: int) -> tuple[Any, ...]:
        return extras, n_envs, *self.numbers_at(0.0), base_keys(self.seed, Stream.KEEP)[0]

    def allocate(self, extras: Extras, n_envs: int, frames: Sequence[Any] | None = None) -> None:
        """Start with empty contents; or with zeros, to fill from a file with these `frames`."""
        if n_envs < 1:
            raise ValueError("its replay has no environments")
        plans = self._plans(n_envs, frames)
        shapes = self._checked_shapes(extras, n_envs, plans)
        *recipe, origin = self._recipe(extras, n_envs)
        contents = _empty(self.store, *recipe, jax.device_put(origin, self.device))
        pools = tuple(
            plan.allocate(self.device, len(frames.pool)) if plan and frames else None
            for plan, frames in zip(plans, shapes.frames, strict=True)
        )
        self.contents = contents._replace(frames=pools)

    def check(self, frames: Sequence[Any]) -> None:
        """Refuse contents from a file, which declared these `frames`, if their counts disagree."""
        contents, capacity = self.filled, self.store.capacity
        if not (0 <= len(self) <= capacity and 0 <= int(contents.position) < capacity):
            raise ValueError("its replay holds more rows than it has room for")
        columns = contents.frames, contents.rows.observation, contents.rows.next_observation
        for each, *pointers, sizes in zip(*columns, frames, strict=True):
            if each and not (sizes_of(each) == list(sizes) and is_consistent(each, pointers)):
                raise ValueError("its replay's frames do not fit its rows")

    def frame_sizes(self) -> list[Sequence[int] | None]:
        """What a file must declare, to `allocate` frames like these."""
        return [sizes_of(each) if each else None for each in self.filled.frames]

    def rows_in_use(self) -> dict[str, int]:
        """By name, the arrays whose later rows hold anything, and must stay out of a file."""
        frames = enumerate(() if self.contents is None else self.contents.frames)
        return {f"frames.{leaf}.pool": int(each.reached) for leaf, each in frames if each}

    def prepare(self, writer: object, rows: Transition) -> None:
        """Be ready for rows like these, whose axes are time and environments."""
        steps, n_envs = rows.reward.shape
        if writer is not self.writer or self.contents is None:
            self.hand_over(extras_of(rows), n_envs)
            self.writer = writer
        if any(self.store.framings):
            self._make_room(steps * n_envs)

    def hand_over(self, extras: Extras, n_envs: int) -> None:
        """Close the open episodes, and be ready for rows with these extras."""
        if self.contents is None:
            self.allocate(extras, n_envs)
            return
        held, extras = (
            tuple(extra for extra in each if not is_low_bits(extra[0]))
            for each in (extras_of(self.contents.rows, axes=1), extras)
        )
        if held != extras:
            raise SettingError(
                f"The replay's rows have the extras {_listing(held)}, but these have "
                f"{_listing(extras)}. Check record_info and the action masks."
            )
        self.cut()
        if not self.store.can_frame(self.filled, n_envs):
            self.contents = self.rebuilt(self.store, self.parts, n_envs).contents
        self.set_lanes(n_envs)

    def set_lanes(self, n_envs: int) -> None:
        """Take rows from this many environments from now on."""
        if len(self.filled.lanes.step) != n_envs:
            self.contents = _with_lanes(self.store, n_envs, self.filled)

    def restart_sampler(self) -> None:
        """Show the sampler every row, as if it had just been added."""
        state = _with_sampler(self.store, *self.numbers_at(0.0), self.filled)
        self.contents = self.filled._replace(sampler=state)

    def _make_room(self, rows: int) -> None:
        frames = list(self.filled.frames)
        for leaf, needed in enumerate(np.asarray(_needed(self.store, rows, self.filled)).tolist()):
            if (each := frames[leaf]) is not None and needed > len(each.pool):
                length = max(needed, len(each.pool) * 3 // 2)
                size = size_of(each.pool) // len(each.pool) * length
                require_room(size, self.store.capacity, self.device)
                frames[leaf] = grown(each, length, self.device)
        self.contents = self.filled._replace(frames=tuple(frames))

    def cut(self) -> None:
        """Truncate the open episodes."""
        if self.contents is not None:
            self.contents, self.writer = _cut(self.store, self.contents), None

    def write(self, writer: object, rows: Transition, start: int, stop: int) -> None:
        """Offer some of a rollout's steps."""
        self.prepare(writer, rows)
        self.contents = _write(self.store, *self.numbers_at(0.0), self.filled, rows, start, stop)

    def write_runs(self, runs: Iterator[Run], n_envs: int = 1) -> None:
        """Offer rows that come one episode after another."""
        for rows, follows in runs:
            size = self._block_size
            if any(self.store.framings):
                size = min(size, rows_at_once(self.store.capacity))
            for start in range(0, len(follows), size):
                count = min(size, len(follows) - start)
                index = np.minimum(np.arange(start, start + size), start + count - 1)
                block = jax.tree.map(itemgetter((index, None)), rows)
                if self.contents is None:
                    self.allocate(extras_of(block), n_envs)
                self.prepare(runs, block)
                numbers, nested = self.numbers_at(0.0), block.nested(self.store.spaces)
                self.contents = _write(
                    self.store, *numbers, self.filled, nested, 0, count, follows[index]
                )
        self.cut()

    @property
    def _block_size(self) -> int:
        row = sum(2 * leaf.size * 4 for leaf in self.store.spaces.observation.leaves)
        return min(max(_BLOCK_BYTES // row, 1), 4096, self.store.capacity)

    def oldest_first(self) -> Array:
        """The filled slots, from the one whose turn is next."""
        size = len(self)
        return np.roll(np.arange(size), -int(self.filled.position) if size else 0)

    def read(self, slots: Array) -> Iterator[Transition]:
        """The rows in these slots as NumPy arrays, in blocks."""
        size = self._block_size
        for start in range(0, len(slots), size):
            chosen = slots[start : start + size]
            rows = _read(self.store, self.filled, np.resize(chosen, size).astype(np.int32))
            yield jax.tree.map(itemgetter(slice(len(chosen))), jax.tree.map(np.array, rows))

    def runs(self, slots: Array | None = None) -> Iterator[Run]:
        """The rows in these slots, or in all, by episode and then by step."""
        slots = self.oldest_first() if slots is None else slots
        if not len(slots):
            return
        episode, step, _ = np.array(self.filled.places)[slots].T
        age = episode - np.int32(self.filled.episodes)  # right even once the numbers wrap round
        order = np.lexsort((step, age))
        follows = np.r_[False, (np.diff(age[order]) == 0) & (np.diff(step[order]) == 1)]
        for rows in self.read(slots[order]):
            count = len(rows.reward)
            yield Run(rows.by_leaf(self.store.spaces), follows[:count])
            follows = follows[count:]

    def rebuilt(self, store: Store, parts: Parts, n_envs: int = 1) -> "Shelf":
        """Another shelf, which was offered these rows, and goes on counting from this one."""
        other = Shelf(store, parts, self.seed, self.device)
        other.write_runs(self.runs(), n_envs)
        if other.contents is not None:
            other.contents = other.contents._replace(offered=jnp.copy(self.filled.offered))
        return other


def extras_of(rows: Transition, axes: int = 2) -> Extras:
    """The names, shapes and types of the extras of rows with this many leading axes."""
    return tuple(
        (name, tuple(array.shape[axes:]), jax.dtypes.canonicalize_dtype(array.dtype).name)
        for name, array in sorted(rows.extras.items())
    )


def _listing(extras: Extras) -> str:
    return ", ".join(f"{name} ({dtype}{list(shape)})" for name, shape, dtype in extras) or "(none)"


@shared(4)
def _empty(
    store: Store, extras: Extras, n_envs: int, parts: Static[Parts], numbers: Any, origin: Any
) -> Contents:
    return store.empty(with_numbers(parts, numbers), extras, n_envs, origin)


@shared(2, donated=(1,))
def _write(
    store: Store, parts: Static[Parts], numbers: Any, contents: Contents, *rows: Any
) -> Contents:
    return store.extend(contents, with_numbers(parts, numbers), *rows)


@shared(2, donated=(0,))
def _with_lanes(store: Store, n_envs: int, contents: Contents) -> Contents:
    return store.with_lanes(contents, extras_of(contents.rows, axes=1), n_envs)


@shared(2)
def _with_sampler(store: Store, parts: Static[Parts], numbers: Any, contents: Contents) -> Any:
    sampler = with_numbers(parts, numbers).sampler

    def show(block: Any, state: Any) -> Any:
        slots = block * 256 + jnp.arange(256)
        rows = store.read(contents, slots)
        return sampler.added(state, jnp.where(slots < contents.size, slots, -1), rows)

    return jax.lax.fori_loop(0, -(-contents.size // 256), show, sampler.init(store.capacity))


@shared(2)
def _needed(store: Store, rows: int, contents: Contents) -> Any:
    return store.frames_needed(contents, rows)


_cut = Shared(Store.cut, donated=(0,))
_read = Shared(Store.read)
