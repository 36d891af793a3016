"""The replay store: pure functions that write transitions in place, and read them back.

Each row knows its episode, its step, and the stride to its successor. A neighbour counts only if
its own episode and step agree, so nothing is ever read across a reset or an overwritten row.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from rollwright.envs.host.wrappers import Stacking
from rollwright.envs.precision import is_low_bits, without_low_bits
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import keys_at, tick
from rollwright.maths.trees import typed_like, written
from rollwright.replay.frames import Frames, Framing, same_bits
from rollwright.replay.parts import Offer
from rollwright.transition import Transition

if TYPE_CHECKING:
    from rollwright.replay.sampling import Parts

Extras = tuple[tuple[str, tuple[int, ...], str], ...]
"""The name, shape and type of each."""

_LONGEST_EPISODE = 2**30  # steps, after which an endless one goes on under a new number


def extras_of(rows: Transition, axes: int = 2) -> Extras:
    """The names, shapes and types of the extras of rows with this many leading axes."""
    return tuple(
        (name, tuple(array.shape[axes:]), jax.dtypes.canonicalize_dtype(array.dtype).name)
        for name, array in sorted(rows.extras.items())
    )


class Lanes(NamedTuple):
    """The episode that each environment is in."""

    episode: Int[Array, " envs"]
    step: Int[Array, " envs"]
    """Of its next transition. 0 starts an episode."""
    slots: Int[Array, "planes envs"]
    """Of its latest transitions, newest first; −1 if one was turned away."""
    newest: Transition
    """Kept apart, since the store may have turned it away."""


class Contents(NamedTuple):
    """Every array of a store. Observations and actions are lists of leaves."""

    rows: Transition
    places: Int[Array, "rows 3"]
    """Each row's episode, step and stride."""
    lengths: Int[Array, " episodes"]
    """Of episodes so far, by their number modulo its length. That is a power of two, so that
    numbers may wrap round."""
    frames: tuple[Frames | None, ...]
    sampler: Any
    lanes: Lanes
    size: Int[Array, ""]
    position: Int[Array, ""]
    """The slot whose turn is next."""
    episodes: Int[Array, ""]
    offered: UInt32[Array, "2"]
    base_key: UInt32[Array, "2"]
    """Where the keeper's random keys start."""


@dataclasses.dataclass(frozen=True)
class Store:
    """The layout of a replay."""

    spaces: Spaces
    capacity: int
    framings: tuple[Framing | None, ...]
    """For each leaf of the observations that is stored once."""
    planes: int = 1
    """A keeper that breaks the order needs each row's n − 1 successors beside it, for n-step
    returns. They lie in further planes of rows, so that their stride is the capacity."""

    @classmethod
    def plan(
        cls,
        spaces: Spaces,
        capacity: int,
        parts: "Parts",
        n_steps: int,
        stacking: Stacking,
        once: bool | None,
    ) -> "Store":
        """The layout for these needs. `once` is SB3's `optimize_memory_usage`."""
        if once and not parts.in_order:
            raise SettingError(
                "optimize_memory_usage shares observations between neighbours, which "
                f"{type(parts.keeper).__name__} would overwrite. Leave one of them out."
            )
        framings = tuple(
            Framing.of(leaf, stacking)
            if parts.in_order
            and (leaf.dtype == np.uint8 and leaf.size > 64 if once is None else once)
            else None
            for leaf in spaces.observation.leaves
        )
        return cls(spaces, capacity, framings, 1 if parts.in_order else n_steps)

    def empty(self, parts: "Parts", extras: Extras, n_envs: int, base_key: ArrayLike) -> Contents:
        """A store for rows whose extras have these shapes and types. It has no frames yet."""
        count, zero = self.planes * self.capacity, jnp.int32(0)
        rows = self._blank(extras, count)
        observation, successor = (
            [
                array if framing is None else jnp.zeros((count, framing.depth), jnp.int32)
                for framing, array in zip(self.framings, arrays, strict=True)
            ]
            for arrays in (rows.observation, rows.next_observation)
        )
        return Contents(
            rows._replace(observation=observation, next_observation=successor),
            jnp.zeros((count, 3), jnp.int32),
            jnp.zeros(1 << (self.capacity - 1).bit_length(), jnp.int32),
            (),
            parts.sampler.init(self.capacity),
            self._idle_lanes(extras, n_envs),
            zero,
            zero,
            zero,
            jnp.zeros(2, jnp.uint32),
            jnp.asarray(base_key),
        )

    def can_frame(self, contents: Contents, n_envs: int) -> bool:
        """Whether frames last long enough for the rows of this many environments."""
        return all(
            len(frames.marks) >= framing.marks_for(self.capacity, n_envs)
            for framing, frames in zip(self.framings, contents.frames, strict=True)
            if framing is not None and frames is not None
        )

    def with_lanes(self, n_envs: int, contents: Contents) -> Contents:
        """The contents, for another number of environments."""
        frames = tuple(
            framing.for_envs(each, n_envs) if framing and each else None
            for framing, each in zip(self.framings, contents.frames, strict=True)
        )
        lanes = self._idle_lanes(extras_of(contents.rows, axes=1), n_envs)
        return contents._replace(frames=frames, lanes=lanes)

    def _idle_lanes(self, extras: Extras, n_envs: int) -> Lanes:
        zeros = jnp.zeros(n_envs, jnp.int32)
        slots = jnp.full((self.planes, n_envs), -1, jnp.int32)
        return Lanes(zeros, zeros, slots, self._blank(extras, n_envs))

    def _blank(self, extras: Extras, count: int) -> Transition:
        def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
            return jnp.zeros((count, *shape), dtype)

        seen = [zeros(leaf.shape, leaf.stored_dtype) for leaf in self.spaces.observation.leaves]
        done = [
            zeros(leaf.shape, jnp.int32 if leaf.discrete else jnp.float32)
            for leaf in self.spaces.action.leaves
        ]
        kept = {name: zeros(shape, dtype) for name, shape, dtype in extras}
        never = zeros((), bool)
        return Transition(seen, done, zeros((), jnp.float32), seen, never, never, kept)

    def extend(
        self,
        contents: Contents,
        parts: "Parts",
        rollout: Transition,
        start: ArrayLike,
        stop: ArrayLike,
        follows: Bool[Array, " time"] | None = None,
    ) -> Contents:
        """Offer these steps of a rollout. Episodes are cut before a step that `follows` none."""

        def add_step(step: Array, contents: Contents) -> Contents:
            if follows is not None:
                contents = self.cut(contents, ~follows[step])
            row = jax.tree.map(lambda rows: rows[step], rollout)
            return typed_like(contents, self.add(contents, parts, row))

        return jax.lax.fori_loop(start, stop, add_step, contents)

    def add(self, contents: Contents, parts: "Parts", transition: Transition) -> Contents:
        """Offer one transition from each environment."""
        lanes, n_envs = contents.lanes, len(transition.reward)
        extras = without_low_bits(transition.extras) | {
            name: transition.extras.get(name, jnp.zeros_like(held))
            for name, held in lanes.newest.extras.items()
            if is_low_bits(name)
        }
        transition = transition._replace(extras=extras)
        row = jax.tree.map(_like, lanes.newest, transition.by_leaf(self.spaces))
        starts = lanes.step == 0
        episodes = contents.episodes + jnp.cumsum(starts, dtype=jnp.int32)
        episode = jnp.where(starts, episodes - 1, lanes.episode)
        slots = self._slots(contents, parts, transition)
        earlier = lanes.slots[:-1]
        earlier = jnp.where((earlier[..., None] == slots).any(-1), -1, earlier)  # overwritten now
        recent = jnp.concatenate([slots[None], earlier])
        targets = self._targets(recent)

        # A lone row that is sure to be kept needs no scatter, which XLA cannot join to the rest.
        is_lone = n_envs == self.planes == 1 and parts.in_order

        def put(table: Array, values: Array, index: Array = targets) -> Array:
            if is_lone:
                return written(table, index.reshape(()), values[0])
            return table.at[index].set(values[None], mode="drop")

        frames, packed = self._framed(contents, row)
        step = jnp.where(row.ended, 0, (lanes.step + 1) & (_LONGEST_EPISODE - 1))
        stride = jnp.full(n_envs, n_envs if self.planes == 1 else self.capacity, jnp.int32)
        return Contents(
            jax.tree.map(put, contents.rows, packed),
            put(contents.places, jnp.stack([episode, lanes.step, stride], -1)),
            put(contents.lengths, lanes.step + 1, episode[None] & (len(contents.lengths) - 1)),
            frames,
            parts.sampler.added(contents.sampler, slots, transition),
            Lanes(episode, step, recent, row),
            jnp.minimum(contents.size + n_envs, self.capacity),
            (contents.position + n_envs) % self.capacity,
            episodes[-1],
            tick(contents.offered, jnp.int32(n_envs)),
            contents.base_key,
        )

    def _slots(self, contents: Contents, parts: "Parts", transition: Transition) -> Array:
        order = np.arange(len(transition.reward), dtype=np.int32)
        slots = (contents.position + order) % self.capacity
        if parts.in_order and len(order) <= self.capacity:
            return slots
        number = contents.offered[0] * 2.0**32 + contents.offered[1] + (order + 1.0)
        offer = Offer(transition, number, slots, self.capacity)
        chosen = parts.keeper.slots(offer, keys_at(contents.base_key, contents.offered))
        slots = jnp.where(contents.size + order < self.capacity, slots, chosen)
        overwritten = ((slots == slots[:, None]) & (order > order[:, None])).any(-1)
        return jnp.where(overwritten | (slots >= self.capacity), -1, slots)

    def _targets(self, recent: Array) -> Int[Array, "planes envs"]:
        planes = np.arange(self.planes, dtype=np.int32)[:, None]
        return jnp.where(recent < 0, self.planes * self.capacity, recent + planes * self.capacity)

    def _framed(self, contents: Contents, row: Transition) -> tuple[Any, Transition]:
        """The frames with this row's, and the row with pointers in place of those leaves."""
        frames, now, after = list(contents.frames), [*row.observation], [*row.next_observation]
        for i, (framing, before) in enumerate(zip(self.framings, contents.frames, strict=True)):
            if framing is not None and before is not None:
                pair = now[i], contents.lanes.newest.next_observation[i]
                same = same_bits(*(each.reshape(len(each), -1) for each in pair))
                going_on = (contents.lanes.slots[0] >= 0) & same
                frames[i], now[i], after[i] = framing.write(before, going_on, now[i], after[i])
        return tuple(frames), row._replace(observation=now, next_observation=after)

    def cut(self, contents: Contents, really: ArrayLike = True) -> Contents:
        """Truncate the episodes that are open."""
        lanes = contents.lanes
        targets = self._targets(jnp.where(really & (lanes.step > 0), lanes.slots, -1))
        truncated = contents.rows.truncated.at[targets].set(True, mode="drop")
        return contents._replace(
            rows=contents.rows._replace(truncated=truncated),
            lanes=lanes._replace(step=jnp.where(really, 0, lanes.step)),
        )

    def emptied(self, contents: Contents, parts: "Parts", really: Bool[Array, ""]) -> Contents:
        """Forget every row. They stay where they are, but are never drawn."""
        fresh = functools.partial(parts.sampler.init, self.capacity)
        return contents._replace(
            sampler=jax.lax.cond(really, fresh, lambda: contents.sampler),
            size=jnp.where(really, 0, contents.size),
            position=jnp.where(really, 0, contents.position),
        )

    def with_new_sampler(self, contents: Contents, parts: "Parts") -> Contents:
        """Show the sampler every row, as if it had just been added."""

        def show(block: Array, state: Any) -> Any:
            slots = block * 256 + jnp.arange(256)
            rows = self.read(contents, slots)
            return parts.sampler.added(state, jnp.where(slots < contents.size, slots, -1), rows)

        blocks, blank = -(-contents.size // 256), parts.sampler.init(self.capacity)
        return contents._replace(sampler=jax.lax.fori_loop(0, blocks, show, blank))

    def merged(
        self,
        contents: Contents,
        parts: "Parts",
        other: Contents,
        given_up: Bool[Array, " capacity"],
        sources: Int[Array, " capacity"],
        offered: UInt32[Array, "2"],
    ) -> Contents:
        """A full store, whose slots that are `given_up` take the other's rows at `sources`."""
        planes, own = np.arange(self.planes)[:, None] * self.capacity, jnp.arange(self.capacity)
        targets = jnp.where(given_up, planes + own, len(contents.places)).ravel()
        sources_in_planes = (planes + sources).ravel()
        rows, places = jax.tree.map(
            lambda ours, theirs: ours.at[targets].set(theirs[sources_in_planes], mode="drop"),
            (contents.rows, contents.places),
            (other.rows, other.places.at[:, 0].add(contents.episodes)),
        )
        slots = jnp.where(given_up, own, -1)
        return contents._replace(
            rows=rows,
            places=places,
            sampler=parts.sampler.added(contents.sampler, slots, self.read(other, sources)),
            lanes=contents.lanes._replace(slots=jnp.full_like(contents.lanes.slots, -1)),
            size=jnp.int32(self.capacity),
            episodes=contents.episodes + other.episodes,
            offered=offered,
        )

    def frames_needed(self, rows: int, contents: Contents) -> Int[Array, " leaves"]:
        """How long each leaf's pool must be, to be sure of taking this many more rows."""
        pairs = zip(self.framings, contents.frames, strict=True)
        return jnp.array([f.needed(each, rows) if f and each else 0 for f, each in pairs])

    def has_room(self, contents: Contents, rows: int) -> Bool[Array, ""]:
        """Whether they are that long."""
        lengths = np.array([len(each.pool) if each else 0 for each in contents.frames])
        return (self.frames_needed(rows, contents) <= lengths).all()

    def read(self, contents: Contents, slots: Int[Array, " batch"]) -> Transition:
        """The raw transitions in these slots."""
        rows: Transition = jax.tree.map(
            lambda table: table.at[slots].get(mode="clip"), contents.rows
        )
        observation, successor = (
            [
                array if framing is None or frames is None else framing.read(frames, array)
                for framing, frames, array in zip(
                    self.framings, contents.frames, arrays, strict=True
                )
            ]
            for arrays in (rows.observation, rows.next_observation)
        )
        rows = rows._replace(observation=observation, next_observation=successor)
        return rows.nested(self.spaces)

    def away(
        self, contents: Contents, slots: Int[Array, " batch"], steps: ArrayLike
    ) -> tuple[Int[Array, " batch"], Bool[Array, " batch"]]:
        """The slots so many steps later in the same episodes, and whether they hold those steps."""
        episode, step, stride = contents.places[slots].T
        others = (slots + steps * stride) % len(contents.places)
        place = contents.places[others]
        return others, (place[:, 0] == episode) & (place[:, 1] == step + steps) & (place[:, 2] > 0)


def _like(model: Array, value: Array) -> Array:
    return jnp.asarray(value, model.dtype)
