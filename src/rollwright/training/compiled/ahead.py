"""Running ahead: one compiled call takes many steps, which callbacks are then shown one by one.

If anyone needs the state at a step in between, the call is made again from the same inputs, for
just so many steps. Chunks do not change results, so that is the state that single steps would give.
"""

import collections
import itertools
import threading
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rollwright.compilation.sharing import Bound
from rollwright.envs.base import BatchedInfos, Observed, StepResult
from rollwright.replay import undo
from rollwright.training.driver import ChunkInput, ChunkOutput, Stretch
from rollwright.training.executors import MOST_PAST_STEPS, LoopInput, LoopOutput
from rollwright.training.functions import AgentFunctions, State
from rollwright.transition import Transition

if TYPE_CHECKING:
    from rollwright.training.compiled.driver import CompiledDriver


class Lookahead(Stretch):
    """A stretch that has been run already. With `learns`, it goes on through updates."""

    def __init__(
        self,
        driver: "CompiledDriver",
        functions: AgentFunctions,
        program: Bound,
        given: LoopInput,
        chunk: ChunkInput,
        *,
        learns: bool,
    ) -> None:
        code = [functions.learner, functions.skeleton, driver.envs.env]
        super().__init__(chunk.steps, code + [functions.shaping.reward_fn] * learns)
        self._driver, self._program, self._given, self._chunk = driver, program, given, chunk
        self._lock = threading.RLock()  # another thread may close it
        self._first_row = self.cursor = driver.cursor
        self.reached = chunk.start
        """The total count of steps, at the latest that has been taken from it."""
        self.learns, self.was_wasted = learns, False
        # Updates overwrite the rollout's earlier rows, and some of the replay's.
        self._rollout = jax.tree.map(np.array, given.rollout) if learns else None
        self._buffer = chunk.strategy.buffer if learns else None
        self._rows_ahead = MOST_PAST_STEPS * driver.envs.n_envs
        if self._buffer is not None:
            self._replay = undo.before(self._rows_ahead, given.replay)

        done = driver.run(program, given, chunk.strategy)
        self._done = done if learns else done._replace(state=given.state)  # one copy is enough
        output = driver.read(done, chunk.start)
        self._ahead = output.steps, len(output.updates), output.error is None
        self._episodes, self._scalars = collections.deque(output.episodes), output.updates
        fits = output.steps <= driver.steps_on_record(learns=learns)
        self._rows = self._recorded(done, output.steps) if fits and output.steps else iter(())
        driver.envs.catch_up = self.close
        if self._buffer is not None:
            self._buffer._catch_up = self.close

    @property
    def _holds(self) -> bool:
        envs = self._driver.envs
        return not self.is_closed and envs.driven_by is self._driver and envs.may_lag

    def step(self) -> ChunkOutput | None:
        driver, episodes = self._driver, self._episodes
        with self._lock:
            if not self._holds or (row := next(self._rows, None)) is None:
                return None
            self.steps, self.cursor = self.steps + 1, self.cursor + 1
            driver.hold_out(*row)
            self.reached += driver.envs.n_envs
        output = ChunkOutput(1)
        while episodes and episodes[0].step == self.reached:
            output.episodes.append(episodes.popleft())
        return output

    def update(self) -> ChunkOutput | None:
        with self._lock:
            if not self._holds or self.updates == len(self._scalars) or self._driver.has_writes:
                return None
            self.updates, self.cursor = self.updates + 1, 0
            if self.updates == len(self._scalars):
                self._driver.samples = self._done.metrics.samples
        return ChunkOutput(updates=[self._scalars[self.updates - 1]])

    def state(self) -> State:
        with self._lock:
            if not self.updates:
                return self._given.state
            if self.updates < len(self._scalars):
                self.close()
            return self._done.state

    def close(self) -> None:
        driver = self._driver
        with self._lock, jax.core.eval_context():  # whoever asks may be inside a `jax.jit`
            if self.is_closed:
                return
            self.is_closed, driver.envs.catch_up = True, None
            if self._buffer is not None:
                self._buffer._catch_up = None
            if self._ahead != (self.steps, self.updates, True):
                self.was_wasted = True
                self._done = driver.run(self._program, self._rewound(), self._chunk.strategy)
            driver.arrive(self._done)

    def _rewound(self) -> LoopInput:
        """The call's inputs again, for the steps and updates that have been taken from it."""
        rollout = self._done.collector.rollout
        if self._rollout is not None:
            rollout = jax.device_put(self._rollout, self._driver.device, may_alias=False)
        if (buffer := self._buffer) is not None:
            buffer._take_back(undo.undone(self._rows_ahead, buffer._filled, self._replay))
        fields: dict[str, Any] = {
            "replay": self._chunk.strategy.lend(rollout),
            "rollout": rollout,
            "steps": np.int32(self.steps),
            "hold_last_update": np.bool_(self.cursor > 0),
        }
        return self._given._replace(**fields)

    def _recorded(self, done: LoopOutput, steps: int) -> Iterator[tuple[Transition, StepResult]]:
        """Each step, as rows of NumPy arrays that are its own."""
        first, n_envs = self._first_row, self._driver.envs.n_envs

        def copied(column: Any) -> Any:
            rows = np.asarray(column)
            rows = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:]) if self.learns else rows
            return rows[first : first + steps].copy()

        # Now, since the next call uses these arrays up.
        table = jax.tree.map(copied, done.past if self.learns else done.collector.rollout)
        observed = jax.tree.map(
            lambda rows, last: np.concatenate([rows[1:], np.asarray(last)[None]]),
            table.observation,
            done.collector.episodes.observation,
        )
        infos = jax.tree.map(lambda rows: np.asarray(rows)[:steps].copy(), done.infos)
        structure: Any
        columns, structure = jax.tree.flatten(table)
        has_ended, no_infos = table.ended.any(1).tolist(), [infos] * n_envs

        def step(index: int, row: Any) -> tuple[Transition, StepResult]:
            seen = row.next_observation  # one array unless an episode ends, as on the host
            if has_ended[index]:
                seen = jax.tree.map(itemgetter(index), observed)
            info: Any = no_infos
            if infos:
                info = BatchedInfos(jax.tree.map(itemgetter(index), infos), n_envs)
            outcome = row.next_observation, row.reward, row.terminated, row.truncated
            return row, StepResult(*outcome, info, Observed(seen, None))

        return map(step, itertools.count(), map(structure.unflatten, zip(*columns, strict=True)))
