"""From the parts in `replay=` to a batch: draw, relabel, prepare, and sum n steps."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.errors import SettingError, unknown
from rollwright.maths.trees import where_rows
from rollwright.networks.memory import History
from rollwright.replay.hindsight import ACHIEVED, Goals, Hindsight, new_goals, relabelled
from rollwright.replay.parts import (
    Decisions,
    Keeper,
    OldestFirst,
    Part,
    Prioritized,
    Reservoir,
    Sampler,
    Uniform,
)
from rollwright.replay.store import Contents, Store
from rollwright.settings.declaration import Expected, Missing, Settings
from rollwright.transition import Batch, Transition

_NAMED: dict[str, type[Part]] = {
    part.name: part for part in (OldestFirst, Reservoir, Uniform, Prioritized, Decisions, Hindsight)
}
_JOBS = {"keeper": Keeper, "sampler": Sampler, "hindsight": Hindsight}


class Parts(Settings):
    """What keeps, what samples, and what relabels."""

    keeper: Keeper = OldestFirst()
    sampler: Sampler = Uniform()
    hindsight: Hindsight | None = None

    @classmethod
    def coerce(cls, value: Any) -> "Parts":
        """A part, a name, `{name: ..., ...}`, or a list of those."""
        return value if isinstance(value, Parts) else cls(**parts_by_job(value))

    def validate(self) -> None:
        if self.hindsight is not None and not self.in_order:
            raise SettingError(
                f"Hindsight needs whole episodes, which {type(self.keeper).__name__} does not keep."
            )
        if self.holds and not self.in_order:
            raise SettingError(
                f"{type(self.sampler).__name__} needs each step's successors, which "
                f"{type(self.keeper).__name__} does not keep."
            )

    def require_sequences(self) -> None:
        """Refuse parts that a memory cannot be learned with."""
        if self.hindsight is not None:
            raise SettingError(
                "Hindsight changes what a memory saw, so its stored states are void."
            )
        if not self.in_order:
            name = type(self.keeper).__name__
            raise SettingError(f"A memory needs whole episodes, which {name} does not keep.")
        if self.holds:
            name = type(self.sampler).__name__
            raise SettingError(f"A memory needs every step, but {name} skips those that are held.")

    @property
    def holds(self) -> bool:
        """Whether the sampler joins the steps of a choice that is held."""
        return getattr(type(self.sampler), "is_held", Sampler.is_held) is not Sampler.is_held

    @property
    def in_order(self) -> bool:
        """Whether a transition's successors are always kept longer than itself."""
        return type(self.keeper) is OldestFirst


def parts_by_job(value: Any) -> dict[str, Any]:
    """The parts that a value of `replay` names."""
    if isinstance(value, Parts):
        return value.values()
    if isinstance(value, Mapping) and value.keys() <= _JOBS.keys():  # from a checkpoint
        return {job: part and _part(part) for job, part in value.items()}
    by_job: dict[str, Any] = {}
    for part in map(_part, value if isinstance(value, list | tuple) else filter(None, [value])):
        job = next(job for job, kind in _JOBS.items() if isinstance(part, kind))
        if job in by_job:
            names = f"{type(by_job[job]).__name__} and {type(part).__name__}"
            raise SettingError(f"replay takes one {job}, but was given {names}.")
        by_job[job] = part
    return by_job


def _part(value: Any) -> Any:
    if isinstance(value, str | Mapping):
        options = {"name": value} if isinstance(value, str) else dict(value)
        name = str(options.pop("name", None)).lower().replace("-", "_")
        if name not in _NAMED:
            raise SettingError(unknown("replay part", name, _NAMED))
        return _NAMED[name](**options)
    if isinstance(value, type) and issubclass(value, Part):
        raise SettingError(f"replay takes instances: write {value.__name__}().")
    if not isinstance(value, Keeper | Sampler | Hindsight | Missing):
        raise Expected("a part from rw.replay, its name, or a list of them")
    return value


Rework = Callable[[Transition], Transition]


class Drawn(NamedTuple):
    """A batch, and what it was made from."""

    batch: Batch
    raw: Transition
    """The single steps that were drawn, along one axis: relabelled, but not prepared."""


class _Sum(NamedTuple):
    """Of the steps from each drawn row onwards."""

    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    reached: Int[Array, " batch"]
    going: Bool[Array, " batch"]
    choices: Any
    """How many have run their course."""
    steps: Any


def _ends_choice(sampler: Sampler, rows: Transition) -> Any:
    is_held = sampler.is_held(rows)
    return 1 if is_held is None else 1 - is_held.astype(jnp.int32)


class Sampling(NamedTuple):
    """How batches are made."""

    store: Store
    parts: Parts
    goals: Goals | None
    n_steps: int
    gamma: ArrayLike
    prepare: Rework = lambda rows: rows
    """Applied to raw rows of one step, after any relabelling."""

    def sample(self, contents: Contents, batch_size: int, key: PRNGKeyArray) -> Drawn:
        """Draw a batch."""
        relabel: Rework = lambda rows: rows  # noqa: E731
        slots, weights = self.parts.sampler.draw(contents.sampler, contents.size, batch_size, key)
        if self.parts.hindsight is not None:
            relabel = self._relabeller(contents, slots, self.parts.hindsight, key)
        first = relabel(self.store.read(contents, slots))
        batch, _ = self._summed(contents, first, slots, weights, relabel)
        return Drawn(batch, first)

    def sequences(
        self, length: int, burn_in: int, contents: Contents, batch_size: int, key: PRNGKeyArray
    ) -> Drawn:
        """A batch whose rows come `length` at a time from one piece of an episode.

        The sampler draws a row, which gets a random place in its piece. A piece that its episode
        cuts short repeats its rows, from the drawn one on. No row is then padding, and each is as
        likely as if drawn alone.
        """
        store, count = self.store, -(-batch_size // length)
        drawn, weights = self.parts.sampler.draw(contents.sampler, contents.size, count, key)
        place = jax.random.randint(jax.random.fold_in(key, 1), (count,), 0, length, jnp.int32)
        offsets = np.arange(-burn_in, length + self.n_steps - 1, dtype=np.int32)[:, None] - place
        others, is_real = jax.vmap(lambda steps: store.away(contents, drawn, steps))(offsets)
        window = jnp.where(is_real, others, drawn)

        piece = is_real[burn_in : burn_in + length]
        first, size = piece.argmax(0).astype(jnp.int32), piece.sum(0, dtype=jnp.int32)
        sequence, turn = np.divmod(np.arange(batch_size, dtype=np.int32), length)
        time = first[sequence] + ((place - first)[sequence] + turn) % size[sequence]
        slots = window[burn_in + time, sequence]
        raw = store.read(contents, slots)
        batch, reached = self._summed(contents, raw, slots, weights[sequence], lambda rows: rows)
        later = time + contents.places[reached, 1] - contents.places[slots, 1] + 1

        flat = self.prepare(store.read(contents, window.ravel()))
        rows = jax.tree.map(lambda column: column.reshape(*window.shape, *column.shape[1:]), flat)
        seen = jax.tree.map(partial(_in_turn, is_real), rows.observation, rows.next_observation)
        now, after = (
            History(seen, rows.action, is_real, rows.extras["memory"][0], at, sequence, burn_in)  # type: ignore[arg-type]
            for at in (time, later)
        )
        return Drawn(batch._replace(observation=now, next_observation=after), raw)

    def newest(self, contents: Contents, batch_size: int) -> Batch:
        """Each environment's latest transition, repeated to fill a batch. It may have no slot."""
        lanes = contents.lanes
        index = np.arange(batch_size) % len(lanes.step)
        rows = jax.tree.map(lambda column: column[index], lanes.newest).nested(self.store.spaces)
        return self._single_steps(rows, jnp.ones(batch_size), lanes.slots[0, index])

    def trajectories(self, contents: Contents, count: int, key: PRNGKeyArray) -> Drawn:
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
        flat = store.read(contents, jnp.where(real, others, slots).ravel())
        rows = jax.tree.map(lambda column: column.reshape(*real.shape, *column.shape[1:]), flat)
        return Drawn(self._single_steps(rows, real * weights / ways, slots), flat)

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
        raw: Transition,
        slots: Int[Array, " batch"],
        weights: Float[Array, " batch"],
        relabel: Rework,
    ) -> tuple[Batch, Int[Array, " batch"]]:
        """The batch that starts with the `raw` rows in these slots, and its last steps' slots."""

        def read(slots: Array) -> Transition:
            return self.prepare(relabel(self.store.read(contents, slots)))

        first = last = self.prepare(raw)
        gamma, sampler = jnp.full(len(slots), self.gamma, jnp.float32), self.parts.sampler

        def with_next(so_far: _Sum) -> _Sum:
            later, found = self.store.away(contents, slots, so_far.steps)
            row, going = read(later), so_far.going & found
            choices = so_far.choices + _ends_choice(sampler, row)
            return _Sum(
                so_far.reward + jnp.where(going, so_far.discount * row.reward, 0.0),
                jnp.where(going, so_far.discount * self.gamma, so_far.discount),
                jnp.where(going, later, so_far.reached),
                going & ~row.ended & (choices < self.n_steps),
                choices,
                so_far.steps + 1,
            )

        choices = _ends_choice(sampler, first)
        total = _Sum(
            first.reward, gamma, slots, ~first.ended & (choices < self.n_steps), choices, 1
        )
        if holds := sampler.is_held(first) is not None:
            total = jax.lax.while_loop(lambda so_far: so_far.going.any(), with_next, total)
        else:
            for _ in range(1, self.n_steps):  # XLA drops the reading of fields that go unused
                total = with_next(total)
        reward, discount = total.reward, total.discount
        if holds or self.n_steps > 1:
            last = read(total.reached)
        extras = dict(first.extras)
        if "next_action_mask" in extras:
            extras["next_action_mask"] = last.extras["next_action_mask"]
        batch = Batch(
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
        return batch, total.reached


def _in_turn(is_real: Bool[Array, "time sequences"], now: Array, after: Array) -> Array:
    """Each step's observation, and after the last real step, its successor."""
    is_real = is_real.reshape(*is_real.shape, *[1] * (now.ndim - 2))
    return jnp.concatenate([now[:1], jnp.where(is_real, after, jnp.roll(now, -1, 0))])
