"""The driver for host environments: Python steps them, and acting and updating are compiled.

With a small network, walking pytrees and fetching scalars one by one would cost more than the
update. So for the length of a chunk the state is a plain list, and the scalars are one array.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.envs.host.base import HostEnvs, Observed, StepResult
from rollwright.envs.host.wrappers import Tripwire
from rollwright.envs.precision import is_low_bits, narrowed, widened
from rollwright.envs.values import Array
from rollwright.envs.vmap import Episodes
from rollwright.errors import EnvError
from rollwright.maths.randomness import Stream, derived_seed, step_count_at
from rollwright.replay.room import size_of
from rollwright.training.compiling import sized
from rollwright.training.driver import Chunk, Driver, Report, Snapshot
from rollwright.training.executors import Devices
from rollwright.training.feed import Feed
from rollwright.training.finite import divergence
from rollwright.training.functions import AgentFunctions, State
from rollwright.training.host.actor import LearnerActor
from rollwright.training.host.collector import Aligner, HostCollector
from rollwright.training.rollout import RolloutSpec
from rollwright.transition import Transition

_LARGE = 2**23  # bytes


class HostUpdater:
    """Holds a state's arrays, the policy's first."""

    def __init__(
        self, program: AgentFunctions, state: State, feed: Feed | None, devices: Devices | None
    ) -> None:
        self.program, self._feed, self._devices = program, feed, devices
        self.arrays, self._structure = jax.tree.flatten(state)
        # Fresh memory for a large state costs page faults at each of a replay's many updates.
        self._must_copy = is_large = feed is not None and size_of(self.arrays) > _LARGE
        update = sized(_update, program.size, donated=(0, 1) if is_large else (1,), static=3)
        self._update = update.of(program, self._structure, devices and devices.mesh)

    def update(
        self, numbers: Array, rollout: Transition, key_words: Array
    ) -> tuple[dict[str, float], dict[str, Any], bool]:
        """The update's scalars and per-sample arrays, and whether it was sound."""
        if (feed := self._feed) is not None:
            feed.shelf.prepare(feed.writer, rollout)
        if self._must_copy:  # others may hold the arrays that the chunk began with
            self.arrays, self._must_copy = jax.device_put(self.arrays, may_alias=False), False
        self._update.refresh()
        given = numbers, rollout, key_words
        self.arrays, replay, (names, packed), samples = (
            self._update(self.arrays, feed and feed.shelf.contents, *given)
            if self._devices is None
            else self._devices.update(self._update, self.arrays, *given)
        )
        if feed is not None:
            feed.shelf.contents = replay
        sound, *scalars = np.asarray(packed).tolist()
        return dict(zip(names, scalars, strict=True)), samples, bool(sound)

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self.arrays)


def _update(
    program: AgentFunctions,
    structure: Any,
    mesh: Any,
    arrays: Any,
    replay: Any,
    numbers: Any,
    rollout: Any,
    key: Any,
) -> Any:
    state = structure.unflatten(arrays)
    state, replay, learned = program.update(numbers, state, replay, rollout, key)
    names = dict.fromkeys(sorted(learned.scalars))
    packed = jnp.array([learned.sound, *map(learned.scalars.get, names)], jnp.float32)
    return jax.tree.leaves(state), replay, (names, packed), learned.samples


_LONGEST_LEAD = 64  # rows' worth of steps that may wait in the aligner, on their way to a replay


class HostDriver(Driver):
    """A host environment's state cannot be saved, so restoring starts new episodes."""

    max_steps = 2**16

    def __init__(
        self, envs: HostEnvs, plan: RolloutSpec, seed: int, device: Any, *, seeded: bool
    ) -> None:
        super().__init__(envs, plan, seed, device)
        self._seeded = seeded
        if seeded:
            envs.next_seed = None  # as in SB3, the agent's seed replaces one that they came with
        self._tripwire = Tripwire(envs.sources())
        self._collector = HostCollector(envs, plan)
        self._actor = LearnerActor(envs.n_envs, seed, device)
        self._aligner = Aligner(envs.n_envs)
        self._rows: list[Transition] = []
        self._keeps_low_bits = False
        self._since_cut = 0
        self._is_aligning = False
        """Whether the environments have shown that they spend steps on resets."""

    @property
    def cursor(self) -> int:
        return len(self._rows)

    @property
    def running(self) -> bool:
        return self._collector.running and not self._tripwire.is_tripped

    def advance(self, program: AgentFunctions, state: State, chunk: Chunk) -> Report:
        report, updater = Report(state), HostUpdater(program, state, chunk.feed, chunk.devices)
        if self._collector.running and self._tripwire.is_tripped:
            self.envs.driven_by = None
        self._tripwire.disarm()
        try:
            self._advance(updater, chunk, report)
        except BaseException as error:  # noqa: BLE001 - the loop counts the steps, then raises it
            report.error = error
        if self._collector.running:
            self._tripwire.arm()
        report.state = updater.state
        return report

    def _advance(self, updater: HostUpdater, chunk: Chunk, report: Report) -> None:
        n_steps = self.plan.n_steps
        if chunk.steps and not self._collector.running:
            self._restart(chunk.start)
        self._keeps_low_bits = bool(report.state.policy.normalizer.low_bits)
        self._actor.use(updater.program, report.state.policy, chunk.numbers)
        for row, numbers in enumerate(chunk.numbers):
            if row:
                self._actor.move_on(updater.arrays, row)
            for _ in range(min(n_steps - self.cursor, chunk.steps - report.steps)):
                self._rows.append(self._next_row(chunk, report))
                report.steps += 1
            if self.cursor < n_steps or (report.steps == chunk.steps and chunk.hold_last_update):
                return
            self._update(updater, numbers, chunk, report)

    def _restart(self, at: int) -> None:
        self.restore(self.snapshot())
        clock = self._actor.clock  # later episodes must not replay the first ones
        seed = derived_seed(self.seed, Stream.RESET, clock) if clock else self.seed
        is_ours = self._seeded and self.envs.next_seed is None
        self._collector.restart(seed if is_ours else None, at=at)
        self._aligner.clear()

    def _next_row(self, chunk: Chunk, report: Report) -> Transition:
        at = chunk.start + (report.steps + 1) * self.envs.n_envs
        if not self._is_aligning:
            self._last = transition, result = self._step(at)
            if result.idle is None:
                report.episodes += result.episodes
                return transition
            self._is_aligning = True
            self._aligner.add(transition, result)
        wanted = self.plan.n_steps - self.cursor
        if chunk.feed is not None:  # a replay takes steps from any policy, so they can wait
            wanted = max(wanted, min(chunk.steps_left - report.steps, _LONGEST_LEAD))
        if (popped := self._aligner.pop(wanted)) is not None:
            self._actor.clock += 1  # or two updates could share a key
        while popped is None:
            self._aligner.add(*self._step(at))
            popped = self._aligner.pop(wanted)
        transition, result, stored = popped
        self._last = transition, result
        report.episodes += [episode._replace(step=at) for episode in result.episodes]
        return stored

    def _step(self, at: int) -> tuple[Transition, StepResult]:
        step = self._collector.step(self._actor, at)
        self._since_cut += 1
        if self.plan.horizon is not None and self._since_cut % self.plan.horizon == 0:
            return self._collector.cut(*step, at)
        return step

    def _update(self, updater: HostUpdater, numbers: Any, chunk: Chunk, report: Report) -> None:
        try:
            self._rollout = stacked(self._rows)
        except (ValueError, KeyError) as error:
            raise EnvError("The recorded info or the action mask changed shape") from error
        key_words = self.update_origin + step_count_at(self._actor.clock)
        scalars, samples, sound = updater.update(numbers, self._narrowed(self._rollout), key_words)
        if not sound:
            raise divergence(scalars, chunk.start + report.steps * self.envs.n_envs)
        report.updates.append(scalars)
        self._rows, self._actor.rollout_step, self.samples = [], 0, samples

    def _narrowed(self, rollout: Transition) -> Transition:
        return narrowed(self.envs.spaces.observation, rollout, keep_low_bits=self._keeps_low_bits)

    def last_step(self) -> tuple[Transition, StepResult]:
        return self._last

    def last_rollout(self) -> Transition:
        return self._rollout

    def snapshot(self) -> Snapshot:
        rollout = self._narrowed(stacked(self._rows)) if self._rows else None
        return Snapshot(self._actor.clock, rollout, {})

    def restore(self, snapshot: Snapshot) -> None:
        if (rollout := snapshot.interrupted()) is not None:
            self._keeps_low_bits = any(map(is_low_bits, rollout.extras))
            rollout = widened(self.envs.spaces.observation, rollout)
        self._rows = [jax.tree.map(itemgetter(row), rollout) for row in range(snapshot.cursor)]
        self._actor.clock, self._actor.rollout_step = snapshot.clock, self.cursor
        self._since_cut, self.envs.driven_by = self.cursor, None

    def take_over(self, snapshot: Snapshot, episodes: Episodes, memory: Any) -> None:
        """Go on with the compiled driver's rollout and episodes, given as NumPy arrays."""
        self.restore(snapshot)
        self._rows = [jax.tree.map(itemgetter(row), snapshot.rollout) for row in range(self.cursor)]
        self._actor.memory = jax.device_put(memory, self.device)
        live: Any = episodes
        self._collector.join(Observed(live.observation, live.action_mask), live.reward, live.length)


def stacked(items: Sequence[Any]) -> Any:
    """Rows of NumPy arrays as one rollout."""
    # Column by column: jax.tree would walk every row, at a tenth of the cost of collecting it.
    first = items[0]
    if isinstance(first, dict):
        return {name: stacked([item[name] for item in items]) for name in first}
    if isinstance(first, tuple):
        columns = map(stacked, zip(*items, strict=True))
        return Transition._make(columns) if isinstance(first, Transition) else tuple(columns)
    return np.array(items)
