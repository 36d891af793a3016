"""The replay: an agent's `replay_buffer`, or one for a loop of your own.

A `Buffer` owns the arrays, and changes them through the pure functions of its `Store`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.devices import default_device
from rollwright.compilation.sharing import Shared, shared
from rollwright.envs.host.wrappers import Stacking
from rollwright.envs.precision import is_low_bits, widened
from rollwright.envs.values import read_any
from rollwright.errors import SettingError, SpaceError, spell_checked
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.replay import allocation, datasets, files
from rollwright.replay.allocation import Allocator
from rollwright.replay.datasets import StoredRows, Stretch
from rollwright.replay.hindsight import Goals, HostGoals, require_goals
from rollwright.replay.parts import Reservoir
from rollwright.replay.sampling import Parts, Sampling
from rollwright.replay.store import Contents, Extras, Store, extras_of
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.hyperparameters import Hyperparameters, Static, with_row
from rollwright.storage.checkpoint import Arrays, Target, interpreting, opened
from rollwright.transition import Batch, Transition

_MOST_EXACT = 10**9  # NumPy's limit; beyond it, drawing with replacement hardly differs
_COUNT, _SHARE = checks.count(), checks.number(0, 1)


class Buffer:
    """A replay of raw transitions, with actions in the environment's units.

    Args:
        observation_space: Of one environment.
        action_space: Of one environment.
        capacity: The most transitions that it holds. One that cannot fit in memory is refused.
        replay: What it keeps and how it samples: parts, as an agent's `replay` takes them.
        n_steps: The steps that each sampled transition spans, unless its episode ends first.
        gamma: Discounts the rewards of those steps.
        frame_stack: How many frames an observation holds, so that each is stored once.
        optimize_memory_usage: Store all observations once, or none. By default, images are.
        seed: For sampling, and for a keeper's choices.
    """

    _catch_up: Callable[[], None] | None = None
    """While training has run ahead with the contents: takes them back to the present step."""

    @spell_checked
    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        capacity: int = 1_000_000,
        *,
        replay: Any = None,
        n_steps: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        optimize_memory_usage: bool | None = None,
        seed: int | None = None,
    ) -> None:
        spaces = Spaces.of(observation_space, action_space)
        parts = checked("replay", replay, Parts.coerce)
        n_steps = checked("n_steps", n_steps, _COUNT)
        store = Store.plan(
            spaces,
            checked("capacity", capacity, _COUNT),
            parts,
            n_steps,
            Stacking(checked("frame_stack", frame_stack, _COUNT)),
            checked("optimize_memory_usage", optimize_memory_usage, checks.optional(checks.flag)),
        )
        if seed is None:
            seed = np.random.SeedSequence().generate_state(1).item()
        gamma, seed = checked("gamma", gamma, _SHARE), checked("seed", seed, checks.count(0))
        self._set_up(files.Header(store, parts, n_steps, gamma, seed, 0), default_device())
        self._allocator.shapes((), 1)

    @classmethod
    def _of(cls, header: files.Header, device: Any) -> Self:
        """An empty buffer, for a store that has been planned."""
        buffer = cls.__new__(cls)
        buffer._set_up(header, device)
        return buffer

    def _set_up(self, header: files.Header, device: Any) -> None:
        self._store, self._parts = header.store, header.parts
        self._seed, self._samples, self._device = header.seed, header.samples, device
        self.n_steps = header.n_steps
        """The most steps that a sampled transition spans."""
        self.gamma = header.gamma
        """The discount in `sample`."""
        self._hyperparameters = Hyperparameters(self._parts)
        self._base_key = base_keys(self._seed, Stream.SAMPLE)[0]
        self._held: Contents | None = None
        self._writer: object = None
        """Stands for whoever the open episodes belong to."""
        self._infos: Sequence[str] | None = None
        """For an agent's replay, the keys of an info that the agent keeps."""
        self._memory_size = 0
        """Likewise, the length of the memory that its policy keeps with each step."""
        self._goals: Goals | None = None
        if (hindsight := self._parts.hindsight) is not None:
            require_goals(self._store.spaces.observation)
            if (own := getattr(hindsight, "compute_reward", None)) is not None:
                self._goals = HostGoals(own)

    def fresh(self, capacity: int | None = None) -> "Buffer":
        """An empty buffer like this one, or with another `capacity`."""
        capacity = self.capacity if capacity is None else checked("capacity", capacity, _COUNT)
        other = self._like(dataclasses.replace(self._store, capacity=capacity), self._parts)
        other._allocator.shapes((), 1)
        return other

    # Writing

    @spell_checked
    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any = False,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Offer one transition; or, with a leading axis, one from each of several environments.

        `next_observation` is the true successor, from before any reset. Each environment's
        transitions count as one episode until one of them is `terminated` or `truncated`.
        `extras` are arrays by name, with the same names and shapes each time.
        """
        given = (observation, action, reward, next_observation, terminated, truncated, extras or {})
        rows = datasets.read_step(self._store.spaces, Transition._make(given))
        if self._memory_size and "memory" not in rows.extras:
            rows.extras["memory"] = np.zeros((*rows.reward.shape, self._memory_size), np.float32)
        # Rows of another shape are of other episodes.
        self._write((rows.reward.shape[1], jax.tree.map(np.shape, rows.extras)), rows, 0, 1)

    def extend(self, data: Any, *, extras: Sequence[str] | None = None) -> None:
        """Offer every transition of a dataset, with only these `extras` if any are named.

        It is another buffer, the result of `rw.collect`, a dictionary with the same fields, a
        Minari dataset, its id or folder, or the path of a saved replay or an `.npz`.
        """
        if data is self:
            raise SettingError("A buffer cannot be extended with itself.")
        if extras is None and self._contents is not None:
            extras = list(self._contents.rows.extras)
        self._extend(data, extras)

    def merge(self, other: "Buffer") -> None:
        """`extend` with `other`, except that two reservoirs give a uniform sample of both."""
        if not isinstance(other, Buffer):
            raise SettingError(f"merge takes a rw.replay.Buffer, got {other!r:.60}. Use extend.")
        keepers = {type(buffer._parts.keeper) for buffer in (self, other)}
        if keepers == {Reservoir} and other is not self and other.offered > len(other):
            self._merge_reservoir(other)
        else:
            self.extend(other)

    def reset(self) -> None:
        """Forget everything."""
        self._contents = None

    # Reading

    def __len__(self) -> int:
        """How many transitions it holds."""
        return 0 if self._contents is None else int(self._contents.size)

    def size(self) -> int:
        """`len`, under SB3's name."""
        return len(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A replay has no attribute {name!r}. Read its rows with transitions() or sample(), "
            "and its size with len(), capacity and offered."
        )

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._store.capacity

    @property
    def offered(self) -> int:
        """How many transitions it was ever offered."""
        if self._contents is None:
            return 0
        high, low = np.asarray(self._contents.offered).tolist()
        return int(high << 32 | low)

    @property
    def nbytes(self) -> int:
        """The memory that it takes. Frames take theirs as they come, and the rest at once."""
        return 0 if self._contents is None else allocation.bytes_taken(self._contents)

    def transitions(self) -> Transition:
        """A copy of every transition, oldest first unless a keeper has broken the order."""
        self._require_rows()
        blocks = self._rows.oldest_first()
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
        return widened(self._store.spaces.observation, rows)

    @spell_checked
    def sample(self, batch_size: int, *, progress: float = 0.0) -> Batch:
        """Draw `batch_size` rows, as NumPy arrays. `progress`, from 0 to 1, is for schedules."""
        self._require_rows()
        if self._parts.hindsight is not None and self._goals is None:
            raise SettingError("Without an environment, Hindsight needs its compute_reward.")
        self._samples += 1
        goals = self._goals and self._goals.current()
        shape = (self._store, goals, self.n_steps, checked("batch_size", batch_size, _COUNT))
        parts, row = self._parts_at(progress)
        key = self._base_key + step_count_at(self._samples)
        batch = _sample(shape, parts, row, self._filled, self.gamma, key)
        batch = jax.tree.map(np.array, batch)
        if self._goals is not None:
            self._goals.check()
        return batch

    def update_priorities(self, slots: Any, errors: Any, *, progress: float = 0.0) -> None:
        """Tell the sampler the `errors` on a batch, whose field `slot` gives the `slots`."""
        slots, errors = read_any("slots", slots), read_any("errors", errors).astype(np.float32)
        if slots.ndim != 1 or slots.dtype.kind not in "iu" or slots.shape != errors.shape:
            raise SpaceError(
                f"Expected one error for each slot, got {errors.shape}, {slots.shape}."
            )
        if not np.isfinite(errors).all():
            raise SpaceError("The errors must be finite.")
        self._require_rows()
        if not len(slots) or slots.min() < 0 or slots.max() >= len(self):
            raise SpaceError(f"The slots must be from 0 to {len(self) - 1}.")
        parts, row = self._parts_at(progress)
        state = _learned(parts, row, self._filled.sampler, slots.astype(np.int32), errors)
        self._contents = self._filled._replace(sampler=state)

    def _parts_at(self, progress: float) -> tuple[Static[Parts], Any]:
        """The parts as compiled functions take them: their structure, and a row of numbers."""
        row = self._hyperparameters.row(checked("progress", progress, _SHARE))
        return self._hyperparameters.structure, row

    def _require_rows(self) -> None:
        if not len(self):
            raise SettingError("The replay is empty.")

    # Files

    def save(self, path: Target) -> None:
        """Write it to `path`, a zip's name or an open file, a piece at a time."""
        files.save(path, self._header, self._contents)

    @classmethod
    def load(cls, path: Target, *, replay: Any = None) -> Self:
        """Open what `save` wrote, or a checkpoint's replay. `replay` gives other parts."""
        with opened(path) as saved, interpreting(path):
            layout = files.saved_layout(saved, path)
            buffer = cls._of(files.saved_header(saved, layout, replay), default_device())
            buffer._unpack(layout, saved.shards)
        return buffer

    def _unpack(self, layout: Mapping[str, Any], shards: Iterable[Arrays]) -> None:
        self._contents = files.unpack(layout, shards, self._allocator)
        if not files.has_sampler(layout, self._parts):
            self._restart_sampler()

    # Changing the layout

    @property
    def _header(self) -> files.Header:
        return files.Header(
            self._store, self._parts, self.n_steps, self.gamma, self._seed, self._samples
        )

    def _like(self, store: Store, parts: Parts) -> "Buffer":
        """An empty buffer with this layout."""
        other = Buffer._of(self._header._replace(store=store, parts=parts, samples=0), self._device)
        other._goals, other._infos = self._goals, self._infos
        other._memory_size = self._memory_size
        return other

    def _move_to(self, device: Any) -> None:
        if device != self._device:
            self._contents, self._device = jax.device_put(self._contents, device), device

    def _take_over(self, other: "Buffer") -> None:
        """Go on with the layout and the rows of a buffer that was made for that."""
        self._store, self._parts = other._store, other._parts
        self._hyperparameters = other._hyperparameters
        self._contents, self._writer = other._contents, other._writer

    def _rebuild(self, store: Store, parts: Parts, n_envs: int = 1) -> None:
        """Copy the rows into another layout, and go on counting from where this one is."""
        other = self._like(store, parts)
        other._write_stretches(self._rows.by_episode(), n_envs)
        if other._contents is not None:
            other._contents = other._contents._replace(offered=jnp.copy(self._filled.offered))
        self._take_over(other)

    def _refit(self, store: Store, parts: Parts) -> None:
        """Go on with this layout and these parts, copying the rows only if they must move."""
        if store != self._store or (parts.in_order and not self._parts.in_order):
            self._rebuild(store, parts)
            return
        is_same = type(parts.sampler) is type(self._parts.sampler)
        self._parts, self._hyperparameters = parts, Hyperparameters(parts)
        if not is_same:
            self._restart_sampler()

    def _restart_sampler(self) -> None:
        if self._contents is not None:
            self._contents = self._contents._replace(sampler=None)
            self._apply(Store.with_new_sampler)

    # The contents

    @property
    def _contents(self) -> Contents | None:
        """Allocated at the first write, which shows the extras."""
        if (catch_up := self._catch_up) is not None:
            catch_up()
        return self._held

    @_contents.setter
    def _contents(self, contents: Contents | None) -> None:
        if (catch_up := self._catch_up) is not None:
            catch_up()
        self._held = contents

    @property
    def _allocator(self) -> Allocator:
        return Allocator(self._store, self._parts, self._seed, self._device)

    @property
    def _rows(self) -> StoredRows:
        return StoredRows(self._store, self._contents)

    @property
    def _filled(self) -> Contents:
        assert self._contents is not None
        return self._contents

    def _apply(self, method: Callable[..., Contents], *arguments: Any) -> None:
        """Change the contents in place, by a method of the store that takes them and the parts."""
        parts, row = self._parts_at(0.0)
        self._contents = _applied(method, self._store, parts, row, self._filled, *arguments)

    def _lend(self, writer: object, rows: Transition) -> Contents:
        """The contents, ready for rows like these, whose axes are time and environments.

        Compiled code uses them up, so what it returns must go to `_take_back`.
        """
        steps, n_envs = rows.reward.shape
        if writer != self._writer or self._contents is None:
            self._begin_episodes(extras_of(rows), n_envs)
            self._writer = writer
        if any(self._store.framings):
            count = steps * n_envs
            self._contents = allocation.with_room(self._store, self._filled, count, self._device)
        return self._filled

    def _take_back(self, contents: Contents | None) -> None:
        self._contents = contents

    def _begin_episodes(self, extras: Extras, n_envs: int) -> None:
        """Close the open episodes, and be ready for rows with these extras."""
        if self._contents is None:
            self._contents = self._allocator.allocate(extras, n_envs)
            return
        held, given = _listing(extras_of(self._contents.rows, axes=1)), _listing(extras)
        if held != given:
            raise SettingError(
                f"The replay's rows have the extras {held}, but these have {given}. "
                "Check record_info and the action masks."
            )
        self._cut_episodes()
        if not self._store.can_frame(self._filled, n_envs):
            self._rebuild(self._store, self._parts, n_envs)
        if len(self._filled.lanes.step) != n_envs:
            self._contents = _with_lanes(self._store, n_envs, self._filled)

    def _cut_episodes(self) -> None:
        if self._contents is not None:
            self._contents, self._writer = _cut(self._store, self._contents), None

    def _write(
        self, writer: object, rows: Transition, start: int, stop: int, *follows: Any
    ) -> None:
        """Offer some of a rollout's steps."""
        self._lend(writer, rows)
        self._apply(Store.extend, rows, start, stop, *follows)

    def _extend(
        self, data: Any, extras: Sequence[str] | None, optional: Sequence[str] = ()
    ) -> None:
        """With these `extras`, and those `optional` ones that the data has; or with all."""
        source = data._rows if isinstance(data, Buffer) else data
        if self._memory_size and extras is not None:
            extras = [name for name in extras if name != "memory"]
        infos = self._infos if extras is None else [*extras, *optional]
        stretches = datasets.stretches_of(source, self._store.spaces, infos)
        if extras is not None:
            stretches = (each.keeping(extras, optional) for each in stretches)
        if self._memory_size:
            stretches = (each.with_blank_memory(self._memory_size) for each in stretches)
        self._write_stretches(stretches)

    def _write_stretches(self, stretches: Iterator[Stretch], n_envs: int = 1) -> None:
        size = datasets.block_size(self._store)
        if any(self._store.framings):
            size = min(size, allocation.rows_at_once(self.capacity))
        for rows, follows in stretches:
            for start in range(0, len(follows), size):
                count = min(size, len(follows) - start)
                index = np.minimum(np.arange(start, start + size), start + count - 1)
                block = jax.tree.map(itemgetter((index, None)), rows).nested(self._store.spaces)
                if self._contents is None:
                    self._begin_episodes(extras_of(block), n_envs)
                self._write(stretches, block, 0, count, follows[index])
        self._cut_episodes()

    def _merge_reservoir(self, other: "Buffer") -> None:
        """Take in rows of a full reservoir, in proportion to how many it stands for."""
        if self._store != other._store:
            raise SettingError(
                "Reservoirs merge only if they have the same spaces, capacity and n_steps. "
                "To offer the other's rows one by one, use extend."
            )
        n_envs = 1 if self._contents is None else len(self._contents.lanes.step)
        self._begin_episodes(extras_of(other._filled.rows, axes=1), n_envs)
        ours, theirs, capacity = self.offered, other.offered, self.capacity
        random = np.random.default_rng([Stream.KEEP, self._seed, ours, theirs])
        if max(ours, theirs) < _MOST_EXACT:
            kept = random.hypergeometric(ours, theirs, capacity)
        else:
            kept = min(random.binomial(capacity, ours / (ours + theirs)), len(self))
        given_up = np.ones(capacity, bool)
        given_up[random.permutation(len(self))[:kept]] = False
        sources = random.permutation(capacity).astype(np.int32)
        self._apply(Store.merged, other._filled, given_up, sources, step_count_at(ours + theirs))


def _listing(extras: Extras) -> str:
    named = (
        f"{name} ({dtype}{list(shape)})" for name, shape, dtype in extras if not is_low_bits(name)
    )
    return ", ".join(named) or "(none)"


_cut = Shared(Store.cut, donated=(0,))
_with_lanes = Shared(Store.with_lanes, static=2, donated=(0,))


@shared(3, donated=(1,))
def _applied(
    method: Callable[..., Contents],
    store: Store,
    parts: Static[Parts],
    row: Any,
    contents: Contents,
    *arguments: Any,
) -> Contents:
    return method(store, contents, with_row(parts, row), *arguments)


@shared(2)
def _sample(
    shape: tuple[Store, Goals | None, int, int],
    parts: Static[Parts],
    row: Any,
    contents: Contents,
    gamma: float,
    key_words: Any,
) -> Batch:
    store, goals, n_steps, batch_size = shape
    sampling = Sampling(store, with_row(parts, row), goals, n_steps, gamma)
    return sampling.sample(contents, batch_size, keys_at(key_words, step_count_at(0))).batch


@shared(donated=(1,))
def _learned(parts: Static[Parts], row: Any, state: Any, slots: Any, errors: Any) -> Any:
    return with_row(parts, row).sampler.learned(state, slots, errors)
