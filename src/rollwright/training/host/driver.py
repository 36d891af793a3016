"""The driver for host environments: Python steps them, and acting and updating are compiled.

With a small network, walking pytrees and fetching scalars one by one would cost more than the
update. So for the length of a chunk the state and the replay are plain lists, and the scalars are
one array.
"""

import threading
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import Shared, shared
from rollwright.envs.base import EnvBatch, Observed, StepResult
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.host.wrappers import Tripwire
from rollwright.envs.precision import is_low_bits, narrowed, widened
from rollwright.envs.values import Array
from rollwright.envs.vmap import Episodes
from rollwright.errors import EnvError
from rollwright.maths.randomness import Stream, derived_seed, step_count_at
from rollwright.replay.store import Contents
from rollwright.training.driver import ChunkInput, ChunkOutput, Driver, Snapshot, Stretch
from rollwright.training.functions import AgentFunctions, State, UpdateMetrics, divergence
from rollwright.training.host.actor import LearnerActor
from rollwright.training.host.collector import Aligner, HostCollector
from rollwright.training.host.rows import Inbox, stacked
from rollwright.training.raw_rows import SCALES, RawRows
from rollwright.training.rollout import RolloutSpec
from rollwright.transition import Transition

_LONGEST_LEAD = 64  # rows' worth of steps that may wait in the aligner, on their way to a replay


class HostDriver(Driver):
    """A host environment's state cannot be saved, so restoring starts new episodes."""

    max_steps = 2**16

    def __init__(
        self, envs: EnvBatch, spec: RolloutSpec, seed: int, device: Any, *, seeded: bool
    ) -> None:
        super().__init__(envs, spec, seed, device)
        self._seeded = seeded
        if seeded:
            envs.next_seed = None  # as in SB3, the agent's seed replaces one that they came with
        self._tripwire = Tripwire(envs.sources())
        self._collector = HostCollector(envs, spec)
        self._actor = LearnerActor(envs.n_envs, seed, device)
        self._aligner = Aligner(envs.n_envs)
        self.inbox = Inbox(device)
        self._rows: list[Transition] = []
        self._rollout: Any = None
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

    def advance(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> tuple[State, ChunkOutput]:
        stretch = self.stretch(functions, state, chunk)
        output = self.take(stretch, chunk.steps, hold_last_update=chunk.hold_last_update)
        return stretch.state(), output

    def stretch(self, functions: AgentFunctions, state: State, chunk: ChunkInput) -> "HostStretch":
        self._keeps_low_bits = bool(state.policy.normalizer.low_bits)
        return HostStretch(self, functions, state, chunk)

    def take(self, stretch: "HostStretch", steps: int, *, hold_last_update: bool) -> ChunkOutput:
        """The next steps of a stretch, with their updates."""
        output = ChunkOutput()
        if self._collector.running and self._tripwire.is_tripped:
            self.envs.driven_by = None
        self._tripwire.disarm()
        try:
            self._take(stretch, steps, hold_last_update, output)
        except BaseException as error:  # noqa: BLE001 - the trainer counts the steps, then raises it
            output.error = error
        if self._collector.running:
            self._tripwire.arm()
        return output

    def _take(
        self, stretch: "HostStretch", steps: int, hold_last_update: bool, output: ChunkOutput
    ) -> None:
        n_steps = self.spec.n_steps
        if steps and not self._collector.running:
            self._restart(stretch.chunk.start)
        while True:
            if count := min(n_steps - len(self._rows), steps - output.steps):
                stretch.prepare(self._actor)
            for _ in range(count):
                self._rows.append(self._next_row(stretch, output))
                output.steps += 1
                stretch.steps += 1
            if len(self._rows) < n_steps or (output.steps == steps and hold_last_update):
                return
            self._update(stretch, output)

    def _restart(self, at: int) -> None:
        self.restore(self.snapshot())
        count = self._actor.step_count  # later episodes must not replay the first ones
        seed = derived_seed(self.seed, Stream.RESET, count) if count else self.seed
        is_ours = self._seeded and self.envs.next_seed is None
        self._collector.restart(seed if is_ours else None, at=at)
        self._aligner.clear()

    def _next_row(self, stretch: "HostStretch", output: ChunkOutput) -> Transition:
        chunk = stretch.chunk
        at = chunk.start + (stretch.steps + 1) * self.envs.n_envs
        if (raw_rows := chunk.strategy.raw_rows) is not None:
            return self._raw_row(raw_rows, at, output)
        if not self._is_aligning:
            self._last = transition, result = self._step(at)
            if result.idle is None:
                output.episodes += result.episodes
                return transition
            self._is_aligning = True
            self._aligner.add(transition, result)
        wanted = self.spec.n_steps - self.cursor
        if chunk.strategy.off_policy:  # a replay takes steps from any policy, so they can wait
            wanted = max(wanted, min(chunk.steps_left - stretch.steps, _LONGEST_LEAD))
        if (popped := self._aligner.pop(wanted)) is not None:
            self._actor.step_count += 1  # or two updates could share a key
        while popped is None:
            self._aligner.add(*self._step(at))
            popped = self._aligner.pop(wanted)
        transition, result, stored = popped
        self._last = transition, result
        output.episodes += [episode._replace(step=at) for episode in result.episodes]
        return stored

    def _raw_row(self, raw_rows: RawRows, at: int, output: ChunkOutput) -> Transition:
        """The actor and callbacks see the wrapper's values. A `VecEnv` has no idle steps."""
        step, raw = raw_rows.around(lambda: self._collector.step(self._actor, at))
        self._last = transition, result = self._within_horizon(step, at)
        output.episodes += result.episodes
        return transition._replace(**raw)

    def _step(self, at: int) -> tuple[Transition, StepResult]:
        return self._within_horizon(self._collector.step(self._actor, at), at)

    def _within_horizon(
        self, step: tuple[Transition, StepResult], at: int
    ) -> tuple[Transition, StepResult]:
        self._since_cut += 1
        if self.spec.horizon is not None and self._since_cut % self.spec.horizon == 0:
            return self._collector.cut(*step, at)
        return step

    def _update(self, stretch: "HostStretch", output: ChunkOutput) -> None:
        self._rollout = None  # so that two are never held
        try:
            self._rollout = stacked(self._rows)
        except (ValueError, KeyError) as error:
            raise EnvError("The recorded info or the action mask changed shape") from error
        key_words = self.update_key + step_count_at(self._actor.step_count)
        metrics: Any = stretch.learn(self._narrowed(self._rollout), key_words)
        if not metrics.finite:
            reached = stretch.chunk.start + stretch.steps * self.envs.n_envs
            raise divergence(metrics.scalars, reached)
        output.updates.append(metrics.scalars)
        self._rows, self._actor.rollout_step, self.samples = [], 0, metrics.samples

    def _narrowed(self, rollout: Transition) -> Transition:
        return narrowed(self.envs.spaces.observation, rollout, keep_low_bits=self._keeps_low_bits)

    def last_step(self) -> tuple[Transition, StepResult]:
        return self._last

    def last_rollout(self) -> Transition:
        return self._rollout

    def snapshot(self) -> Snapshot:
        rollout = self._narrowed(stacked(self._rows)) if self._rows else None
        return Snapshot(self._actor.step_count, rollout, {})

    def restore(self, snapshot: Snapshot) -> None:
        if (rollout := snapshot.interrupted()) is not None:
            self._keeps_low_bits = any(map(is_low_bits, rollout.extras))
            rollout = widened(self.envs.spaces.observation, rollout)
        self._rows = [jax.tree.map(itemgetter(row), rollout) for row in range(snapshot.cursor)]
        self._actor.step_count, self._actor.rollout_step = snapshot.step_count, self.cursor
        self._since_cut, self.envs.driven_by = self.cursor, None

    def take_over(self, snapshot: Snapshot, episodes: Episodes, memory: Any) -> None:
        """Go on with the compiled driver's rollout and episodes, given as NumPy arrays."""
        self.restore(snapshot)
        self._rows = [jax.tree.map(itemgetter(row), snapshot.rollout) for row in range(self.cursor)]
        self._actor.memory = jax.device_put(memory, self.device)
        live: Any = episodes
        self._collector.join(Observed(live.observation, live.action_mask), live.reward, live.length)


class HostStretch(Stretch):
    """How far a chunk has come, with its state. Steps are taken only as they are asked for."""

    def __init__(
        self, driver: HostDriver, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> None:
        # Each update looks for changes by itself, except in the goals of a compiled environment.
        goals = [driver.envs.env] if isinstance(driver.envs, CompiledVecEnv) else []
        super().__init__(chunk.steps, [functions.learner, functions.skeleton, *goals])
        self.chunk, self._driver = chunk, driver
        self._updater = HostUpdater(functions, state, chunk, driver.inbox)
        self._state: State | None = state
        self._acting_row: int | None = None
        self._lock = threading.RLock()  # an update may use up the arrays that a thread asks for

    def prepare(self, actor: LearnerActor) -> None:
        """Have it act with the policy and the hyperparameters of the rollout under way."""
        if self._acting_row is None:
            actor.use(self._updater.functions, self.state().policy, self.chunk.hyperparameters)
            self._acting_row = 0
        if self._acting_row != self.updates:
            actor.move_on(self._updater.arrays, self.updates)
            self._acting_row = self.updates

    def learn(self, rollout: Transition, key_words: Array) -> UpdateMetrics:
        """Take the next update."""
        with self._lock:
            self._state = None
            row = self.chunk.hyperparameters[self.updates]
            metrics = self._updater.update(row, rollout, key_words)
            self.updates += 1
        return metrics

    def step(self) -> ChunkOutput | None:
        if self.steps == self.length or (self.steps and not self._driver.running):
            return None
        return self._driver.take(self, 1, hold_last_update=True)

    def update(self) -> ChunkOutput | None:
        return self._driver.take(self, 0, hold_last_update=False) if self._driver.running else None

    def state(self) -> State:
        with self._lock:
            if self._state is None:
                self._state = self._updater.state
            return self._state


class HostUpdater:
    """Holds a state's arrays, the policy's first.

    A replay's many updates change them in place: allocating them would cost as much as a small
    update. Others may keep the state that they gave or were shown, so that is copied first.
    """

    def __init__(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput, inbox: Inbox
    ) -> None:
        self.functions, self._strategy, self._inbox = functions, chunk.strategy, inbox
        self._replay: Contents | None = None
        self._flat_replay = _flat(None)
        self.arrays, self._structure = jax.tree.flatten(state)
        self._shown, self._is_in_place = self.arrays, chunk.strategy.off_policy
        donated = (0, 1) if self._is_in_place else (1,)
        update = Shared(_update, static=3, donated=donated, size=functions.size)
        self._compiled = update.of(functions, self._structure, chunk.executor.mesh)
        self._update = chunk.executor.for_update(self._compiled)

    def update(self, row: Array, rollout: Transition, key_words: Array) -> UpdateMetrics:
        """Learn from a rollout. The scalars and the flag are Python's."""
        if (replay := self._strategy.lend(rollout)) is not self._replay:
            self._flat_replay = _flat(replay)
        if (raw_rows := self._strategy.raw_rows) is not None:
            scales: Any = raw_rows.scales()
            rollout = rollout._replace(extras={**rollout.extras, SCALES: scales})
        inputs = row, rollout, key_words
        is_kept = self._is_in_place and self.arrays is self._shown
        arrays = _copied(self.arrays) if is_kept else self.arrays
        self._compiled.refresh()
        self.arrays, self._flat_replay, (names, packed), samples = self._update(
            arrays, self._flat_replay, *(self._inbox(inputs) if self._is_in_place else inputs)
        )
        self._replay = _whole(self._flat_replay)
        self._strategy.take_back(self._replay)
        finite, *scalars = np.asarray(packed).tolist()
        return UpdateMetrics(dict(zip(names, scalars, strict=True)), samples, finite)

    @property
    def state(self) -> State:
        """It stays whole. If an update was cut short with the arrays, it is the one last shown."""
        if self.arrays is not self._shown and any(array.is_deleted() for array in self.arrays):
            self.arrays = self._shown
        self._shown = self.arrays
        return jax.tree.unflatten(self._structure, self.arrays)


def _flat(tree: Any) -> dict[Any, list[Any]]:
    """Its leaves, under its structure."""
    leaves, structure = jax.tree.flatten(tree)
    return {structure: leaves}


def _whole(flat: dict[Any, list[Any]]) -> Any:
    ((structure, leaves),) = flat.items()
    return structure.unflatten(leaves)


@shared(0)
def _copied(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]


def _update(functions: AgentFunctions, structure: Any, mesh: Any, *arguments: Any) -> Any:
    arrays, replay, row, rollout, key = arguments
    state = structure.unflatten(arrays)
    state, replay, metrics = functions.update(row, state, _whole(replay), rollout, key)
    names = dict.fromkeys(sorted(metrics.scalars))
    packed = jnp.array([metrics.finite, *map(metrics.scalars.get, names)], jnp.float32)
    return jax.tree.leaves(state), _flat(replay), (names, packed), metrics.samples
