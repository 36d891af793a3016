"""The driver for compiled environments: a chunk is one call of one compiled loop."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rollwright.compilation import devices
from rollwright.compilation.programs import Size
from rollwright.compilation.sharing import Shared
from rollwright.envs.base import BatchedInfos, Observed, StepResult
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.values import action_for_environment
from rollwright.envs.vmap import EnvInputs, VmapEnv
from rollwright.errors import StorageError
from rollwright.maths.randomness import Stream, base_keys, derived_seed, step_count_at
from rollwright.maths.trees import written, zeros
from rollwright.replay import undo
from rollwright.replay.allocation import size_of
from rollwright.storage.trees import from_named, to_named
from rollwright.training.compiled.ahead import Lookahead
from rollwright.training.compiled.collector import CollectorState, CompiledCollector, diagnose
from rollwright.training.driver import ChunkInput, ChunkOutput, Driver, Snapshot
from rollwright.training.executors import MOST_PAST_STEPS, Endings, LoopInput, LoopOutput
from rollwright.training.functions import (
    ActingInput,
    AgentFunctions,
    Policy,
    Row,
    State,
    UpdateMetrics,
    divergence,
)
from rollwright.training.host.actor import acting_base_keys
from rollwright.training.host.driver import HostDriver
from rollwright.training.rollout import RolloutSpec
from rollwright.training.step_locals import fingerprint
from rollwright.training.strategies import Strategy
from rollwright.transition import Decision, Episode, Transition

_RECORD_BYTES = 2**18  # of the infos, and of the rollouts, that a chunk keeps for callbacks
_LONGEST_KEPT = 8  # steps of such a rollout
_MOST_BYTES_AHEAD = 2**22
_FIRST_WARINESS = 64


@dataclasses.dataclass(frozen=True)
class CompiledLoop:
    """One program that acts, steps and updates, for a number of steps that is given at run time.

    It is a loop of steps inside a loop of rollouts. A fault ends both, with the state intact.
    """

    functions: AgentFunctions
    collector: CompiledCollector
    max_steps: int

    @property
    def size(self) -> Size:
        return self.functions.size

    def across(self, axis: str) -> "CompiledLoop":
        """For `vmap` over runs, along the axis of this name."""
        return dataclasses.replace(self, collector=dataclasses.replace(self.collector, axis=axis))

    def start(
        self, row: Row, policy: Policy, now: CollectorState, keys: Array, env_inputs: EnvInputs
    ) -> CollectorState:
        """Fill in new episodes, a blank memory and an empty rollout."""
        collector = self.collector.given(env_inputs)
        episodes = collector.start(now)
        memory = self.functions.blank_memory(row, policy, len(episodes.reward))
        now = now._replace(episodes=episodes, memory=memory)
        step, _ = jax.eval_shape(lambda: collector.act(now, self._decide(row, policy, keys, now)))
        return now._replace(rollout=zeros(step, collector.spec.n_steps))

    def advance(self, *fields: Any) -> LoopOutput:
        """Take `steps` steps in each environment, updating whenever the rollout is full.

        It takes fewer if the replay needs to grow. The `fields` are those of a `LoopInput`, apart
        so that some can be donated.
        """
        given, n_steps = LoopInput(*fields), self.collector.spec.n_steps
        table, inputs = given.hyperparameters, (given.acting_keys, given.env_inputs)
        # Compiled functions, so that finding their shapes does not trace them a second time.
        step, update = (jax.jit(functools.partial(f)) for f in (self._step, self.functions.update))

        def update_is_due(now: LoopOutput) -> Array:
            held = given.hold_last_update & (now.steps == given.steps)
            return (now.collector.cursor == n_steps) & ~held

        def unfinished(now: LoopOutput) -> Array:
            has_work = (now.steps < given.steps) | update_is_due(now)
            has_room = self.functions.has_room(now.replay, now.collector.rollout.reward.size)
            return has_work & has_room & now.finite

        def can_step(now: LoopOutput) -> Array:
            return (now.steps < given.steps) & (now.collector.cursor < n_steps) & now.step_is_finite

        def collect(row: Row, now: LoopOutput) -> LoopOutput:
            collector, ending, info, finite = step(row, now.state.policy, now.collector, *inputs)
            return now._replace(
                collector=collector,
                steps=now.steps + finite,
                endings=written(now.endings, now.steps, ending),
                infos=written(now.infos, now.steps, info),
                step_is_finite=finite,
            )

        def learn(row: Row, now: LoopOutput) -> LoopOutput:
            key = given.update_key + now.collector.step_count
            state, replay, metrics = update(row, now.state, now.replay, now.collector.rollout, key)
            scalars = written(now.metrics.scalars, now.updates, metrics.scalars)
            finite = self.collector.agreed(metrics.finite)
            metrics = UpdateMetrics(scalars, metrics.samples, finite)
            return now._replace(
                state=state, replay=replay, updates=now.updates + finite, metrics=metrics
            )

        def whole_rollout(row: Row, now: LoopOutput) -> LoopOutput:
            """With no choice for the host between steps. A step with a fault only repeats."""

            def every_step(now: LoopOutput) -> LoopOutput:
                return jax.lax.fori_loop(0, n_steps, lambda _, now: collect(row, now), now)

            fits = (now.collector.cursor == 0) & (now.steps + n_steps <= given.steps)
            return jax.lax.cond(fits, every_step, lambda same: same, now)

        def rollout(now: LoopOutput) -> LoopOutput:
            # JAX leaves out of a loop or a branch whatever that passes on unchanged.
            row = table[now.updates]
            if n_steps > 1 and devices.on_accelerator():
                now = whole_rollout(row, now)
            now = jax.lax.while_loop(can_step, functools.partial(collect, row), now)
            if now.past is not None:
                now = now._replace(past=written(now.past, now.updates, now.collector.rollout))
            due = update_is_due(now)
            now = jax.lax.cond(due, functools.partial(learn, row), lambda same: same, now)
            cursor = jnp.where(due & now.metrics.finite, 0, now.collector.cursor)
            return now._replace(collector=now.collector._replace(cursor=cursor))

        state, replay = given.state, given.replay
        collector = given.collector._replace(rollout=given.rollout)
        _, ending, info, _ = jax.eval_shape(step, table[0], state.policy, collector, *inputs)
        *_, shapes = jax.eval_shape(
            update, table[0], state, replay, collector.rollout, given.update_key
        )
        zero, true = jnp.int32(0), jnp.array(True)
        endings = zeros(ending, self.max_steps)
        metrics = UpdateMetrics(zeros(shapes.scalars, len(table)), zeros(shapes.samples), true)
        infos = zeros(info, min(_RECORD_BYTES // max(size_of(info), 1), MOST_PAST_STEPS) + 1)
        kept = self.rollouts_kept(given.rollout)
        past = zeros(given.rollout, kept) if kept else None
        blank = LoopOutput(
            state, replay, collector, zero, endings, infos, past, true, zero, metrics
        )
        return jax.lax.while_loop(unfinished, rollout, blank)

    def rollouts_kept(self, rollout: Transition) -> int:
        """How many a chunk keeps a record of. It pays only where updates are small and frequent."""
        if len(rollout.reward) > _LONGEST_KEPT or self.size == "large":
            return 0
        count = min(MOST_PAST_STEPS // len(rollout.reward), _RECORD_BYTES // size_of(rollout))
        return count if count > 1 else 0

    def _decide(self, row: Row, policy: Policy, keys: Array, now: CollectorState) -> Decision:
        mask = now.episodes.action_mask if self.collector.spec.masks else None
        given = ActingInput(now.episodes.observation, mask, now.memory, now.step_count, now.cursor)
        return self.functions.decide(row, policy, given, keys)

    def _step(
        self, row: Row, policy: Policy, now: CollectorState, keys: Array, env_inputs: EnvInputs
    ) -> tuple[CollectorState, Endings, dict[str, Any], Array]:
        blank = self.functions.blank_memory(row, policy, len(now.episodes.reward))
        decision = self._decide(row, policy, keys, now)
        now, outcome, finite = self.collector.given(env_inputs).step(now, decision, blank)
        episodes, ended = outcome.state, jnp.logical_or(outcome.terminated, outcome.truncated)
        logged = {
            name: jnp.float32(value).reshape(ended.shape)
            for name, value in self.collector.spec.logged(outcome.info).items()
        }
        ending = Endings(jnp.where(ended, episodes.length, 0), episodes.reward, logged)
        return now, ending, dict(outcome.info), finite


class CompiledDriver(Driver):
    """The environments' states are arrays too, so a restored run gives identical results."""

    envs: CompiledVecEnv

    def __init__(self, envs: CompiledVecEnv, spec: RolloutSpec, seed: int, device: Any) -> None:
        super().__init__(envs, spec, seed, device)
        # This bounds the records of finished episodes and of updates, which each chunk allocates.
        self.max_steps = min(max(2**16 // envs.n_envs, 16), 2**11 * spec.n_steps)
        if device.platform != "cpu":
            self.max_steps = max(self.max_steps, 2 * spec.n_steps)
        keys = acting_base_keys(seed, envs.n_envs), self.update_key
        self._acting_keys, self._update_key = jax.device_put(keys, device)
        self._waiting: Snapshot | None = Snapshot(0, None, {})  # until a program gives it shape
        self._collector: CollectorState
        self._cursor = 0  # the collector's, which is slow to read
        self._infos: dict[str, Any] = {}
        self._infos_row = self._kept = 0
        """The latest step's row of those, and how many rollouts a chunk keeps."""
        self._last: tuple[Transition, StepResult] | None = None
        self._writes: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        """What callbacks have written, by leaf and by row, that the rollout has yet to get."""
        self._ahead: Lookahead | None = None
        self._wariness, self._wary_until = _FIRST_WARINESS, 0
        """After updates were run ahead in vain: for how many steps none is, and up to which."""

    @property
    def cursor(self) -> int:
        if self._ahead is not None:
            return self._ahead.cursor
        return self._cursor if self._waiting is None else self._waiting.cursor

    @property
    def running(self) -> bool:
        if self._waiting is not None:
            return bool(self._waiting.episodes)
        return self.envs.driven_by in (self, None)  # evaluation leaves None, and our episodes alone

    def advance(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> tuple[State, ChunkOutput]:
        loop, given = self._prepared(functions, state, chunk)
        done = self.run(chunk.executor.for_loop(loop), given, chunk.strategy)
        self._last, self.envs.driven_by = None, self
        self.arrive(done)
        return done.state, self.read(done, chunk.start)

    def stretch(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> Lookahead | None:
        if self._waiting is not None or self.envs.driven_by is not self or not self.envs.may_lag:
            return None
        loop, given = self._prepared(functions, state, chunk)
        if (program := chunk.executor.for_running_ahead(loop)) is None:
            return None
        self._kept = loop.rollouts_kept(given.rollout)
        buffer, within = chunk.strategy.buffer, self.spec.n_steps - self.cursor
        learns = bool(self._kept) and chunk.steps > within and self._is_bold(chunk.start)
        if learns and buffer is not None:
            learns = undo.is_possible(buffer._store, buffer._parts, buffer._filled)
        most = _MOST_BYTES_AHEAD * self.spec.n_steps // size_of(given.rollout)
        if (steps := min(chunk.steps, self.steps_on_record(learns=learns), most)) < 2:
            return None
        given, chunk = given._replace(steps=np.int32(steps)), chunk._replace(steps=steps)  # type: ignore[arg-type]
        self._ahead = Lookahead(self, functions, program, given, chunk, learns=learns)
        return self._ahead

    def _is_bold(self, step: int) -> bool:
        return not 0 < self._wary_until - step <= self._wariness * self.envs.n_envs

    def steps_on_record(self, *, learns: bool) -> int:
        """Of how many steps from here a chunk keeps all that callbacks are shown."""
        rows = self.spec.n_steps * (self._kept if learns else 1) - self._cursor
        return min([rows, *map(len, jax.tree.leaves(self._infos))])

    def _prepared(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> tuple[CompiledLoop, LoopInput]:
        self._catch_up()
        rows = chunk.hyperparameters
        loop = self._ready(functions, state, rows[0])
        table = np.zeros((self.max_steps // self.spec.n_steps + 2, rows.shape[1]), np.float32)
        table[: len(rows)] = rows
        now, copies = self._collector, loop.collector.copies
        fields: dict[str, Any] = {
            "hyperparameters": table,
            "state": state,
            "replay": chunk.strategy.lend(now.rollout),
            "collector": now._replace(episodes=copies.fitted(now.episodes), rollout=None),  # type: ignore[arg-type]
            "rollout": now.rollout,
            "acting_keys": self._acting_keys,
            "update_key": self._update_key,
            "env_inputs": self._inputs_of(copies),
            "steps": np.int32(chunk.steps),
            "hold_last_update": np.bool_(chunk.hold_last_update),
        }
        return loop, LoopInput(**fields)

    def run(
        self, program: Callable[..., LoopOutput], given: LoopInput, strategy: Strategy
    ) -> LoopOutput:
        """Make the call, and keep the arrays that it gives for those that it has used up."""
        done = program(*given)
        strategy.take_back(done.replay)
        self._collector = done.collector
        if steps := _count(done.steps):
            self._infos, self._infos_row = done.infos, steps - 1
        return done

    def arrive(self, done: LoopOutput) -> None:
        """Stand at the end of a call."""
        self._cursor = _count(done.collector.cursor)
        if _count(done.updates):
            self.samples = done.metrics.samples
        if (ahead := self._ahead) is not None and ahead.learns:
            self._wariness = 2 * self._wariness if ahead.was_wasted else _FIRST_WARINESS
            self._wary_until = ahead.reached + self._wariness * self.envs.n_envs * ahead.was_wasted
        self._ahead = None
        self._show()

    def read(self, done: LoopOutput, start: int) -> ChunkOutput:
        """What happened in a call that began at this count of steps."""
        steps, count, metrics = _count(done.steps), _count(done.updates), done.metrics
        is_finite = _count(metrics.finite)
        names, tried = list(metrics.scalars), count + (not is_finite)
        columns = [np.asarray(column)[:tried].tolist() for column in metrics.scalars.values()]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        rows = rows or [{} for _ in range(tried)]
        episodes = self._episodes(done.endings, steps, start)
        output = ChunkOutput(steps, episodes, rows[:count])
        reached = start + steps * self.envs.n_envs
        if not _count(done.step_is_finite):
            row = self._rows(_count(done.collector.cursor))
            output.error = error = diagnose(row, self.envs.spaces, self.spec)
            error.step = reached + self.envs.n_envs
        elif not is_finite:
            output.error = divergence(rows[-1], reached)
        return output

    def _ready(self, functions: AgentFunctions, state: State, row: Any) -> CompiledLoop:
        """The loop for the environment as it is now, with a collector's state to match."""
        if not self.running:
            self._waiting = self.snapshot()
        live = self._collector.episodes if self._waiting is None else None
        copies = self.envs.vmapped(live)
        loop = CompiledLoop(functions, CompiledCollector(copies, self.spec), self.max_steps)
        if self._waiting is not None:
            self._collector = self._resumed(loop, state, row, self._waiting)
            self._cursor = self._waiting.cursor
            self.envs.seed(derived_seed(self.seed, Stream.RESET, self._waiting.step_count))
            if self.envs.next_seed is not None and not self._waiting.episodes:
                self.envs.reset(self.envs.next_seed)
                self._amend(**self.envs.open_episodes()._asdict())
                self.envs.next_seed = None
            self._waiting = self.envs.driven_by = None
        return loop

    def _show(self) -> None:
        """Let users of the environments see our episodes."""

        def actions() -> Any:
            row = self._rows(self._cursor - 1)
            return action_for_environment(self.envs.spaces.action, row.action)

        self._shown = self._collector.episodes
        self.envs.show(self._shown, actions)

    def settle(self) -> bool:
        """Take in what users have changed in the environments, and say whether this can go on."""
        can_go_on, changed = self.envs.settle(), self.envs.episodes
        if self.envs.driven_by is self and changed is not self._shown:
            assert changed is not None
            self._shown = changed
            self._amend(state=changed.state)
        return can_go_on

    def _amend(self, **fields: Any) -> None:
        arrays = jax.device_put(fields, self.device, may_alias=False)
        episodes = self._collector.episodes._replace(**arrays)
        self._collector = self._collector._replace(episodes=episodes)

    def hand_over(
        self, host: HostDriver, functions: AgentFunctions, state: State, row: Any
    ) -> None:
        """Have the host driver go on from here, in the middle of any episodes."""
        if self.running:
            self._ready(functions, state, row)
            if self.envs.driven_by is not self:
                self.envs.driven_by = self
                self._show()
            live = self._collector.episodes._replace(state=None), self._collector.memory
            host.take_over(self.snapshot(), *jax.tree.map(np.array, live))
        else:
            host.restore(self.snapshot())
        self.envs.is_handed_over, host.samples = True, self.samples

    def _inputs_of(self, copies: VmapEnv) -> EnvInputs:
        inputs = copies.inputs
        if inputs.variables:
            inputs = inputs._replace(variables=jax.device_put(inputs.variables, self.device))
        return inputs

    def _episodes(self, endings: Endings, steps: int, start: int) -> list[Episode]:
        where = np.asarray(endings.length)[:steps].nonzero()
        lengths, rewards, *logged = (
            np.asarray(array)[where].tolist()
            for array in (endings.length, endings.reward, *endings.info.values())
        )
        ends = [start + (step + 1) * self.envs.n_envs for step in where[0].tolist()]
        return [
            Episode(end, env, reward, length, dict(zip(endings.info, info, strict=True)))
            for end, env, reward, length, *info in zip(
                ends, where[1].tolist(), rewards, lengths, *logged, strict=True
            )
        ]

    def _resumed(
        self, loop: CompiledLoop, state: State, row: Any, snapshot: Snapshot
    ) -> CollectorState:
        streams = [
            base_keys(self.seed, stream, self.envs.n_envs) for stream in (Stream.STEP, Stream.RESET)
        ]
        counters = step_count_at(snapshot.step_count), np.int32(snapshot.cursor)
        bare = CollectorState._make((np.stack(streams), *counters, None, None, None))
        inputs = self._acting_keys, self._inputs_of(loop.collector.copies)
        collector = Shared(CompiledLoop.start, size="once")(loop, row, state.policy, bare, *inputs)
        if snapshot.episodes:
            live = {"episodes": collector.episodes, "memory": collector.memory}
            saved, blank = dict(snapshot.episodes), to_named(live)
            if "memory" in saved.keys() ^ blank.keys():  # action noise was added or taken away
                saved = {name: saved.get(name, array) for name, array in blank.items()}
            collector = collector._replace(**from_named(live, saved))
        rows = snapshot.rollout if snapshot.episodes else snapshot.interrupted()
        if rows is not None:
            collector = collector._replace(rollout=_padded(rows, collector.rollout))
        # Each array gets a buffer of its own, which donation needs.
        return jax.device_put(collector, self.device, may_alias=False)

    def _rows(self, index: int | slice) -> Transition:
        return jax.tree.map(
            lambda array: np.array(np.asarray(array)[index]), self._collector.rollout
        )

    def last_step(self) -> tuple[Transition, StepResult]:
        if self._last is None:
            row: Any = self._rows(self.cursor - 1)
            observation = row.next_observation  # one array unless an episode ends, as on the host
            if row.ended.any():
                observation = jax.tree.map(np.array, self._collector.episodes.observation)
            info = jax.tree.map(
                lambda rows: np.array(np.asarray(rows)[min(self._infos_row, len(rows) - 1)]),
                self._infos,
            )
            outcome = row.next_observation, row.reward, row.terminated, row.truncated
            infos = BatchedInfos(info, self.envs.n_envs)
            self.hold_out(row, StepResult(*outcome, infos, Observed(observation, None)))
        assert self._last is not None
        return self._last

    def hold_out(self, row: Transition, result: StepResult) -> None:
        """Make this the latest step, whose arrays callbacks may write to."""
        self._last, self._held_out = (row, result), (*row, result.observed.observation)
        self._unwritten = fingerprint(self._held_out)

    def take_writes(self) -> None:
        if (now := fingerprint(self._held_out)) == self._unwritten:
            return
        (*row, observation), earlier, self._unwritten = self._held_out, self._unwritten, now
        leaves = jax.tree.leaves(row)
        for leaf, array in enumerate(leaves):
            if now[leaf] != earlier[leaf]:
                self._writes[leaf][self.cursor - 1] = np.array(array)
        if now[len(leaves) :] != earlier[len(leaves) :]:  # the next step acts on it
            self._catch_up()
            self._amend(observation=observation)

    @property
    def has_writes(self) -> bool:
        """Whether callbacks have changed a step that compiled code has yet to hear of."""
        return bool(self._writes)

    def _catch_up(self) -> None:
        """Have the collector's state be that of the latest step, as callbacks have left it."""
        if self._ahead is not None:
            self._ahead.close()
        if not self._writes:
            return
        columns, structure = jax.tree.flatten(self._collector.rollout)
        while self._writes:
            leaf, written_rows = self._writes.popitem()
            count = next(16**power for power in range(9) if 16**power >= len(written_rows))
            index = np.arange(count) % len(written_rows)  # repeats, so that few sizes are compiled
            rows = np.array([*written_rows], np.int32)
            values = np.array([*written_rows.values()], columns[leaf].dtype)
            columns[leaf] = _rewritten(columns[leaf], rows[index], values[index])
        self._collector = self._collector._replace(rollout=jax.tree.unflatten(structure, columns))

    def last_rollout(self) -> Transition:
        self._catch_up()
        return self._rows(slice(None))

    def snapshot(self) -> Snapshot:
        if self._waiting is not None:
            return self._waiting
        self._catch_up()
        self.settle()
        high, low = np.asarray(self._collector.step_count).tolist()
        live = {"episodes": self._collector.episodes, "memory": self._collector.memory}
        rollout = self._rows(slice(self.cursor)) if self.cursor else None
        return Snapshot(high << 32 | low, rollout, to_named(live) if self.running else {})

    def restore(self, snapshot: Snapshot) -> None:
        self._waiting = snapshot
        self._writes.clear()


def _count(scalar: Array) -> int:
    return int(np.asarray(scalar))  # several times quicker than JAX's own conversion


@functools.partial(jax.jit, donate_argnums=0)
def _rewritten(column: Array, rows: Array, values: Array) -> Array:
    return column.at[rows].set(values)


def _padded(rows: Transition, empty: Transition) -> Transition:
    def pad(filled: Any, blank: Any) -> Any:
        full = np.array(blank)
        full[: len(filled)] = filled
        return full

    try:
        return jax.tree.map(pad, rows, empty)
    except ValueError as error:
        raise StorageError("The unfinished rollout does not fit this environment.") from error
