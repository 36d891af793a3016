"""The replay as users hold it: an agent's `replay_buffer`, or one for a loop of their own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import shared
from rollwright.envs.precision import is_low_bits, widened
from rollwright.envs.stacking import Stacking
from rollwright.envs.values import read_any
from rollwright.errors import SettingError, SpaceError, spell_checked
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.replay import datasets, files
from rollwright.replay.hindsight import Goals, HostGoals, require_goals
from rollwright.replay.parts import Reservoir
from rollwright.replay.sampling import Parts, Sampling
from rollwright.replay.shelf import Run, Shelf, extras_of, plan_store
from rollwright.replay.store import Contents, Store
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.hyperparameters import Static, with_numbers
from rollwright.storage.checkpoint import Target
from rollwright.transition import Batch, Transition

_MOST_EXACT = 10**9  # NumPy's limit; beyond it, drawing with replacement hardly differs


def merge_reservoirs(shelf: Shelf, other: Shelf) -> None:
    """Take in rows of a reservoir that has overflowed, in proportion to how many it stands for."""
    store, extras = shelf.store, extras_of(other.filled.rows, axes=1)
    if store != other.store:
        raise SettingError(
            "Reservoirs merge only if they have the same spaces, capacity and n_steps. "
            "To offer the other's rows one by one, use extend."
        )
    shelf.hand_over(extras, 1 if shelf.contents is None else len(shelf.filled.lanes.step))
    ours, theirs, capacity = shelf.offered, other.offered, store.capacity
    random = np.random.default_rng([Stream.KEEP, shelf.seed, ours, theirs])
    if max(ours, theirs) < _MOST_EXACT:
        kept = random.hypergeometric(ours, theirs, capacity)
    else:
        kept = min(random.binomial(capacity, ours / (ours + theirs)), len(shelf))
    given_up = np.ones(capacity, bool)
    given_up[random.permutation(len(shelf))[:kept]] = False
    sources = random.permutation(capacity).astype(np.int32)
    arguments = (other.filled, given_up, sources, step_count_at(ours + theirs))
    shelf.contents = _merged(store, *shelf.numbers_at(0.0), shelf.filled, *arguments)


@shared(2, donated=(1,))
def _merged(
    store: Store,
    parts: Static[Parts],
    numbers: Any,
    contents: Contents,
    other: Contents,
    given_up: Any,
    sources: Any,
    offered: Any,
) -> Contents:
    planes = np.arange(store.planes)[:, None] * store.capacity
    targets = jnp.where(given_up, planes + jnp.arange(store.capacity), len(contents.places)).ravel()
    renumbered = other.places.at[:, 0].add(contents.episodes)
    rows, places = jax.tree.map(
        lambda ours, theirs: ours.at[targets].set(theirs[(planes + sources).ravel()], mode="drop"),
        (contents.rows, contents.places),
        (other.rows, renumbered),
    )
    slots = jnp.where(given_up, jnp.arange(store.capacity), -1)
    sampler = with_numbers(parts, numbers).sampler
    return contents._replace(
        rows=rows,
        places=places,
        sampler=sampler.added(contents.sampler, slots, store.read(other, sources)),
        lanes=contents.lanes._replace(slots=jnp.full_like(contents.lanes.slots, -1)),
        size=jnp.int32(store.capacity),
        episodes=contents.episodes + other.episodes,
        offered=offered,
    )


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
        store = plan_store(
            spaces,
            checked("capacity", capacity, _COUNT),
            parts,
            n_steps,
            Stacking(checked("frame_stack", frame_stack, _COUNT)),
            checked("optimize_memory_usage", optimize_memory_usage, checks.optional(checks.flag)),
        )
        if seed is None:
            seed = np.random.SeedSequence().generate_state(1).item()
        shelf = Shelf(store, parts, checked("seed", seed, checks.count(0)), jax.devices()[0])
        shelf.shapes((), 1)
        self._adopt(shelf, n_steps, checked("gamma", gamma, _SHARE))

    @classmethod
    def _around(cls, shelf: Shelf, n_steps: int, gamma: float) -> Self:
        """A buffer for a shelf that exists."""
        buffer = cls.__new__(cls)
        buffer._adopt(shelf, n_steps, gamma)
        return buffer

    def _adopt(self, shelf: Shelf, n_steps: int, gamma: float) -> None:
        self._shelf = shelf
        self.n_steps = n_steps
        """The most steps that a sampled transition spans."""
        self.gamma = gamma
        """The discount in `sample`."""
        self._goals: Goals | None = None
        self._infos: Sequence[str] | None = None
        """For an agent's replay, the keys of an info that the agent keeps."""
        self._samples = 0
        self._last_writer: object = None
        self._origin = base_keys(shelf.seed, Stream.SAMPLE)[0]
        if (hindsight := shelf.parts.hindsight) is not None:
            require_goals(shelf.store.spaces.observation)
            if (own := getattr(hindsight, "compute_reward", None)) is not None:
                self._goals = HostGoals(own)

    def fresh(self, capacity: int | None = None) -> "Buffer":
        """An empty buffer like this one, or with another `capacity`."""
        shelf = self._shelf
        capacity = self.capacity if capacity is None else checked("capacity", capacity, _COUNT)
        store = dataclasses.replace(shelf.store, capacity=capacity)
        other = Buffer._around(
            Shelf(store, shelf.parts, shelf.seed, shelf.device), self.n_steps, self.gamma
        )
        other._shelf.shapes((), 1)
        other._goals, other._infos = self._goals, self._infos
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
        rows = datasets.read_step(self._shelf.store.spaces, Transition._make(given))
        writer = (rows.reward.shape[1], jax.tree.map(np.shape, rows.extras))
        if writer != self._last_writer:  # rows of another shape are of other episodes
            self._last_writer = writer
        self._shelf.write(self._last_writer, rows, 0, 1)

    def extend(self, data: Any, *, extras: Sequence[str] | None = None) -> None:
        """Offer every transition of a dataset, with only these `extras` if any are named.

        It is another buffer, the result of `rw.collect`, a dictionary with the same fields, a
        Minari dataset, its id or folder, or the path of a saved replay or an `.npz`.
        """
        if data is self:
            raise SettingError("A buffer cannot be extended with itself.")
        if extras is None and self._shelf.contents is not None:
            extras = list(self._shelf.contents.rows.extras)
        infos = self._infos if extras is None else extras
        runs = datasets.runs_of(data, self._shelf.store.spaces, infos)
        self._shelf.write_runs(runs if extras is None else (_keeping(extras, run) for run in runs))

    def merge(self, other: "Buffer") -> None:
        """`extend` with `other`, except that two reservoirs give a uniform sample of both."""
        if not isinstance(other, Buffer):
            raise SettingError(f"merge takes a rw.replay.Buffer, got {other!r:.60}. Use extend.")
        keepers = {type(buffer._shelf.parts.keeper) for buffer in (self, other)}
        if keepers == {Reservoir} and other is not self and other.offered > len(other):
            merge_reservoirs(self._shelf, other._shelf)
        else:
            self.extend(other)

    def reset(self) -> None:
        """Forget everything."""
        self._shelf.contents = None

    # Reading

    def __len__(self) -> int:
        """How many transitions it holds."""
        return len(self._shelf)

    def size(self) -> int:
        """`len`, under SB3's name."""
        return len(self)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._shelf.store.capacity

    @property
    def offered(self) -> int:
        """How many transitions it was ever offered."""
        return self._shelf.offered

    @property
    def nbytes(self) -> int:
        """The memory that it takes. Frames take theirs as they come, and the rest at once."""
        return self._shelf.nbytes

    def transitions(self) -> Transition:
        """A copy of every transition, oldest first unless a keeper has broken the order."""
        self._require_rows()
        blocks = self._shelf.read(self._shelf.oldest_first())
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
        return widened(self._shelf.store.spaces.observation, rows)

    @spell_checked
    def sample(self, batch_size: int, *, progress: float = 0.0) -> Batch:
        """Draw `batch_size` rows, as NumPy arrays. `progress`, from 0 to 1, is for schedules."""
        self._require_rows()
        if self._shelf.parts.hindsight is not None and self._goals is None:
            raise SettingError("Without an environment, Hindsight needs its compute_reward.")
        shelf, self._samples = self._shelf, self._samples + 1
        goals = self._goals and self._goals.current()
        shape = (shelf.store, goals, self.n_steps, checked("batch_size", batch_size, _COUNT))
        parts, numbers = shelf.numbers_at(checked("progress", progress, _SHARE))
        key = self._origin + step_count_at(self._samples)
        batch = _sample(shape, parts, numbers, shelf.filled, self.gamma, key)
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
        shelf = self._shelf
        numbers = shelf.numbers_at(checked("progress", progress, _SHARE))
        state = _learned(*numbers, shelf.filled.sampler, slots.astype(np.int32), errors)
        shelf.contents = shelf.filled._replace(sampler=state)

    def _require_rows(self) -> None:
        if not len(self):
            raise SettingError("The replay is empty.")

    # Files

    def save(self, path: Target) -> None:
        """Write it to `path`, a zip's name or an open file, a piece at a time."""
        files.save(path, files.SavedBuffer(self._shelf, self.n_steps, self.gamma, self._samples))

    @classmethod
    def load(cls, path: Target, *, replay: Any = None) -> Self:
        """Open what `save` wrote, or a checkpoint's replay. `replay` gives other parts."""
        saved = files.load(path, replay)
        buffer = cls._around(saved.shelf, saved.n_steps, saved.gamma)
        buffer._samples = saved.samples
        return buffer


def _keeping(extras: Sequence[str], run: Run) -> Run:
    extras = [name for name in extras if not is_low_bits(name)]
    extras += filter(is_low_bits, run.rows.extras)
    for name in (name for name in extras if name not in run.rows.extras):
        raise SpaceError(f"The replay's rows have the extra {name!r}, which the data lacks.")
    return run._replace(rows=run.rows._replace(extras={n: run.rows.extras[n] for n in extras}))


@shared(2)
def _sample(
    shape: tuple[Store, Goals | None, int, int],
    parts: Static[Parts],
    numbers: Any,
    contents: Contents,
    gamma: float,
    words: Any,
) -> Batch:
    store, goals, n_steps, batch_size = shape
    sampling = Sampling(store, with_numbers(parts, numbers), goals, n_steps, gamma)
    return sampling.sample(contents, batch_size, keys_at(words, step_count_at(0)))


@shared(donated=(1,))
def _learned(parts: Static[Parts], numbers: Any, state: Any, slots: Any, errors: Any) -> Any:
    return with_numbers(parts, numbers).sampler.learned(state, slots, errors)
