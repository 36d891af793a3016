"""The driver for compiled environments: the host's side of the compiled loop."""

from typing import Any

import jax
import numpy as np

from rollwright.compilation.sharing import Shared
from rollwright.envs.base import BatchedInfos, Observed, StepResult
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.values import action_for_environment
from rollwright.envs.vmap import EnvInputs, VmapEnv
from rollwright.errors import StorageError
from rollwright.maths.randomness import Stream, base_keys, derived_seed, step_count_at
from rollwright.maths.trees import written
from rollwright.storage.trees import from_named, to_named
from rollwright.training.compiled.collector import CollectorState, CompiledCollector, diagnose
from rollwright.training.compiled.loop import CompiledLoop, Endings, LoopInput, LoopOutput
from rollwright.training.driver import ChunkInput, ChunkOutput, Driver, Snapshot
from rollwright.training.functions import AgentFunctions, State, divergence
from rollwright.training.host.actor import acting_base_keys
from rollwright.training.host.driver import HostDriver
from rollwright.training.rollout import RolloutSpec
from rollwright.training.step_locals import fingerprint
from rollwright.transition import Episode, Transition


class CompiledDriver(Driver):
    """The environments' states are arrays too, so a restored run gives identical results."""

    envs: CompiledVecEnv

    def __init__(self, envs: CompiledVecEnv, spec: RolloutSpec, seed: int, device: Any) -> None:
        super().__init__(envs, spec, seed, device)
        # This bounds the records of finished episodes and of updates, which each chunk allocates.
        self.max_steps = min(max(2**16 // envs.n_envs, 16), 2**11 * spec.n_steps)
        keys = acting_base_keys(seed, envs.n_envs), self.update_key
        self._acting_keys, self._update_key = jax.device_put(keys, device)
        self._waiting: Snapshot | None = Snapshot(0, None, {})  # until a program gives it shape
        self._collector: CollectorState
        self._cursor = 0  # the collector's, which is slow to read

    @property
    def cursor(self) -> int:
        return self._cursor if self._waiting is None else self._waiting.cursor

    @property
    def running(self) -> bool:
        if self._waiting is not None:
            return bool(self._waiting.episodes)
        return self.envs.driven_by in (self, None)  # evaluation leaves None, and our episodes alone

    def advance(self, functions: AgentFunctions, state: State, chunk: ChunkInput) -> ChunkOutput:
        rows = chunk.hyperparameters
        loop = self._ready(functions, state, rows[0])
        table = np.zeros((self.max_steps // self.spec.n_steps + 2, rows.shape[1]), np.float32)
        table[: len(rows)] = rows
        now, copies = self._collector, loop.collector.copies
        fields: dict[str, Any] = {
            "hyperparameters": table,
            "state": state,
            "collector": now._replace(episodes=copies.fitted(now.episodes)),
            "replay": chunk.strategy.lend(now.rollout),
            "acting_keys": self._acting_keys,
            "update_key": self._update_key,
            "env_inputs": self._inputs_of(copies),
            "steps": np.int32(chunk.steps),
            "hold_last_update": np.bool_(chunk.hold_last_update),
        }
        done = chunk.executor.for_loop(loop)(*LoopInput(**fields))
        chunk.strategy.take_back(done.replay)
        self._collector, self._cursor = done.collector, int(done.collector.cursor)
        self._show()
        return self._read(done, chunk.start)

    def _read(self, done: LoopOutput, start: int) -> ChunkOutput:
        steps, count, metrics = int(done.steps), int(done.updates), done.metrics
        names, tried = list(metrics.scalars), count + (not metrics.finite)
        columns = [np.asarray(column)[:tried].tolist() for column in metrics.scalars.values()]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        rows = rows or [{} for _ in range(tried)]
        episodes = self._episodes(done.endings, steps, start)
        output = ChunkOutput(done.state, steps, episodes, rows[:count])
        if steps:
            self._last_info = done.last_info
        if count:
            self.samples = metrics.samples
        reached = start + steps * self.envs.n_envs
        if not done.step_is_finite:
            output.error = error = diagnose(self._rows(self.cursor), self.envs.spaces, self.spec)
            error.step = reached + self.envs.n_envs
        elif not metrics.finite:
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

        self._shown, self.envs.driven_by = self._collector.episodes, self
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
        collector = Shared(CompiledLoop.start)(loop, row, state.policy, bare, *inputs)
        if snapshot.episodes:
            live = {"episodes": collector.episodes, "memory": collector.memory}
            saved, blank = dict(snapshot.episodes), to_named(live)
            if "memory" in saved.keys() ^ blank.keys():  # action noise was added or taken away
                saved = {name: saved.get(name, array) for name, array in blank.items()}
            collector = collector._replace(**from_named(live, saved))
        rows = snapshot.rollout if snapshot.episodes else snapshot.interrupted()
        if rows is not None:
            try:
                collector = collector._replace(
                    rollout=jax.tree.map(_padded, rows, collector.rollout)
                )
            except ValueError as error:
                raise StorageError(
                    "The unfinished rollout does not fit this environment."
                ) from error
        # Each array gets a buffer of its own, which donation needs.
        return jax.device_put(collector, self.device, may_alias=False)

    def _rows(self, index: int | slice) -> Transition:
        return jax.tree.map(
            lambda array: np.array(np.asarray(array)[index]), self._collector.rollout
        )

    def last_step(self) -> tuple[Transition, StepResult]:
        row: Any = self._rows(self.cursor - 1)
        episodes = self._collector.episodes
        observed, info = jax.tree.map(
            np.array,
            (Observed(episodes.observation, episodes.action_mask), self._last_info),  # type: ignore[arg-type]
        )
        if not row.ended.any():  # one array, as on the host
            observed = observed._replace(observation=row.next_observation)
        self._given, self._unwritten = (
            (row, observed.observation),
            fingerprint((row, observed.observation)),
        )
        infos = BatchedInfos(info, self.envs.n_envs)
        return row, StepResult(
            row.next_observation, row.reward, row.terminated, row.truncated, infos, observed
        )

    def take_writes(self) -> None:
        if (now := fingerprint(self._given)) != self._unwritten:
            (row, observation), self._unwritten = self._given, now
            rollout = _rewritten(self._collector.rollout, np.int32(self.cursor - 1), row)
            self._collector = self._collector._replace(rollout=rollout)
            self._amend(observation=observation)

    def last_rollout(self) -> Transition:
        return self._rows(slice(None))

    def snapshot(self) -> Snapshot:
        if self._waiting is not None:
            return self._waiting
        self.settle()
        high, low = np.asarray(self._collector.step_count).tolist()
        live = {"episodes": self._collector.episodes, "memory": self._collector.memory}
        rollout = self._rows(slice(self.cursor)) if self.cursor else None
        return Snapshot(high << 32 | low, rollout, to_named(live) if self.running else {})

    def restore(self, snapshot: Snapshot) -> None:
        self._waiting = snapshot


_rewritten = jax.jit(written, donate_argnums=0)


def _padded(rows: Any, empty: Any) -> Any:
    full = np.array(empty)
    full[: len(rows)] = rows
    return full
