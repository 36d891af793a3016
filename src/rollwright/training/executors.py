"""Where a run's compiled calls are made: on one device, on several, or beside other runs."""

import collections
import functools
import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from rollwright.compilation.programs import Size
from rollwright.compilation.sharing import Bound, Shared, shared
from rollwright.envs.vmap import EnvInputs
from rollwright.errors import SettingError
from rollwright.learners.base import Learner
from rollwright.maths.trees import DEVICES
from rollwright.replay.store import Contents
from rollwright.training.compiled.collector import CollectorState
from rollwright.training.functions import State, UpdateMetrics
from rollwright.transition import Transition

MOST_PAST_STEPS = 256
"""In the rollouts that a chunk keeps a record of."""


class Endings(NamedTuple):
    """The episodes that each step of a chunk finished. The length is 0 where none did."""

    length: Int[Array, "steps envs"]
    reward: Float[Array, "steps envs"]
    info: dict[str, Float[Array, "steps envs"]]


class LoopInput(NamedTuple):
    """A `ChunkInput` and the driver's state, as arrays."""

    hyperparameters: Float[Array, "updates hyperparameters"]
    state: State
    replay: Contents | None
    collector: CollectorState
    """Without its rollout, which alone is used up."""
    rollout: Transition
    acting_keys: UInt32[Array, "2 envs 2"]
    update_key: UInt32[Array, "2"]
    env_inputs: EnvInputs
    steps: Int[Array, ""]
    hold_last_update: Bool[Array, ""]


class LoopOutput(NamedTuple):
    """What the loop carries from step to step, of which the driver makes a `ChunkOutput`."""

    state: State
    replay: Contents | None
    collector: CollectorState
    steps: Int[Array, ""]
    endings: Endings
    infos: dict[str, Any]
    """Of each of the first steps. The last row takes all later ones in turn."""
    past: Transition | None
    """The first rollouts, if they are small, in the same way."""
    step_is_finite: Bool[Array, ""]
    updates: Int[Array, ""]
    metrics: UpdateMetrics
    """A column for each scalar. The rest is of the latest update."""

    @property
    def finite(self) -> Bool[Array, ""]:
        return self.step_is_finite & self.metrics.finite


_DONATED = (LoopInput._fields.index("replay"), LoopInput._fields.index("rollout"))
"""The arguments of `Loop.advance` that it updates in place."""


class Loop(Hashable, Protocol):
    """The compiled driver's program, before it is compiled."""

    @property
    def size(self) -> Size: ...
    def advance(self, *fields: Any) -> LoopOutput: ...
    def across(self, axis: str) -> "Loop": ...


class Executor:
    """Gives the drivers the functions that they call. This one is for a run alone on one device."""

    chunk_seconds = 0.4
    """The aim, so that signals and the display are served within a second."""
    mesh: Mesh | None = None
    """The devices that each call is split among."""
    gives_solo_results = True
    """Whether its results are identical to those of a run alone on one device."""

    def now(self) -> float:
        """A clock of the seconds that the run has cost."""
        return time.perf_counter()

    def for_loop(self, loop: Loop) -> Callable[..., LoopOutput]:
        """The compiled driver's `loop.advance`. It may stop before the end of its chunk."""
        return _alone(loop)

    def for_running_ahead(self, loop: Loop) -> Bound | None:
        """The same, if a second call would give identical results and do nothing else twice."""
        program = _alone(loop) if self.gives_solo_results else None
        return program if program is not None and program.is_pure else None

    def for_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """The host driver's compiled update, on rollouts that Python has collected."""
        return update


def _alone(loop: Loop) -> Bound:
    return Shared(type(loop).advance, donated=_DONATED, size=loop.size).of(loop)


# Several devices


class ShardedExecutor(Executor):
    """Shares a run among `count` devices, from `first` on, or refuses if they cannot share evenly.

    It only places arrays, and XLA adds the communication. Between calls the parameters rest on the
    first device, so nothing else need know of the others.
    """

    mesh: Mesh
    gives_solo_results = False

    def __init__(self, first: Any, count: int, learner: Learner, n_envs: int) -> None:
        if (batch_sizes := learner.batch_sizes(n_envs)) is None:
            raise SettingError(
                f"n_devices={count} shares out whole rollouts, but {type(learner).__name__} "
                "cannot split its update. Give each device seeds of its own instead, with --seeds."
            )
        for what, size in {"n_envs": n_envs, **batch_sizes}.items():
            if size % count:
                raise SettingError(f"{what} ({size}) must be a multiple of n_devices ({count}).")
        present = jax.local_devices(backend=first.platform)
        chosen = present[present.index(first) :][:count]
        if len(chosen) < count:
            forcing = f" To split the CPU, set JAX_NUM_CPU_DEVICES={count} before Python starts."
            raise SettingError(
                f"n_devices is {count}, but JAX has {len(chosen)} from {first.platform}:{first.id}"
                f" on. Give a lower n_devices.{forcing if first.platform == 'cpu' else ''}"
            )
        self._first, self.mesh = first, Mesh(np.array(chosen), (DEVICES,))

    def for_loop(self, loop: Loop) -> Callable[..., LoopOutput]:
        def advance(*fields: Any) -> LoopOutput:
            given = LoopInput(*fields)
            now = given.collector
            collector = now._replace(
                base_keys=self._put(now.base_keys, None, DEVICES),
                step_count=self._put(now.step_count),
                cursor=self._put(now.cursor),
                episodes=self._put(now.episodes, DEVICES),
                memory=self._put(now.memory, DEVICES),
            )
            given = given._replace(
                state=self._put(given.state),
                collector=collector,
                rollout=self._put(given.rollout, None, DEVICES),
                acting_keys=self._put(given.acting_keys, None, DEVICES),
                update_key=self._put(given.update_key),
                env_inputs=self._put(given.env_inputs),
            )
            with jax.set_mesh(self.mesh):
                output = _advance(loop, self.mesh, *given)
            return output._replace(state=jax.device_put(output.state, self._first))

        return advance

    def for_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        def sharded(arrays: Any, replay: Any, row: Any, rollout: Transition, key: Any) -> Any:
            arrays, rollout = self._put(arrays), self._put(rollout, None, DEVICES)
            with jax.set_mesh(self.mesh):
                arrays, *rest = update(arrays, replay, row, rollout, key)
            return jax.device_put(arrays, self._first), *rest

        return sharded

    def _put(self, tree: Any, *axes: str | None) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec(*axes)))


@shared(2, _DONATED)
def _advance(loop: Loop, mesh: Mesh, *fields: Any) -> LoopOutput:
    return loop.advance(*fields)


# Several runs

_CALL_SECONDS = 1.0  # the aim for the chunks of all the runs together
_RUNS = "runs"

Job = Callable[[Executor], None]
"""Trains one agent, with this executor."""


def run_together(jobs: Sequence[Job], width: int, *, vectorised: bool) -> None:
    """Do at most `width` jobs, in shared calls. Runs with a replay cannot be `vectorised`.

    Seeds and numeric hyperparameters are arguments of the compiled loop, so runs that differ in
    nothing else share it. Each is an ordinary `learn`, in a thread of its own. One thread runs at
    a time, until it asks for a chunk. When all have asked, the chunks are mapped.
    """
    seconds = _CALL_SECONDS / len(jobs)
    everyone = runs = [_MappedExecutor(job, seconds, vectorised=vectorised) for job in jobs]
    while runs := [run for run in runs if run.take_turn()]:
        alike: dict[Hashable, list[_MappedExecutor]] = collections.defaultdict(list)
        for run in runs:
            assert run.request is not None
            alike[_signature(*run.request, vectorised=vectorised)].append(run)
        for group in alike.values():
            _answer(group, at_once if vectorised else in_turn, width)
    for run in everyone:
        if run.error is not None:
            raise run.error


class _MappedExecutor(Executor):
    """That of one run among several. Its clock counts its own turns, and its share of each call."""

    def __init__(self, job: Job, chunk_seconds: float, *, vectorised: bool) -> None:
        self.chunk_seconds, self.seconds = chunk_seconds, 0.0
        self.gives_solo_results = not vectorised
        self.request: tuple[Loop, LoopInput] | None = None
        self.answer: LoopOutput | Exception | None = None
        self.error: BaseException | None = None
        self._turn: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._turn_over: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._woke = 0.0
        threading.Thread(target=self._live, args=[job], daemon=True).start()

    def now(self) -> float:
        return self.seconds + time.perf_counter() - self._woke

    def for_loop(self, loop: Loop) -> Callable[..., LoopOutput]:
        return functools.partial(self._ask, loop)

    def _ask(self, loop: Loop, *fields: Any) -> LoopOutput:
        self.request = loop, LoopInput(*fields)
        self._turn_over.put(None)
        self._turn.get()
        answer, self.answer = self.answer, None
        if isinstance(answer, Exception):
            raise answer
        assert answer is not None
        return answer

    def take_turn(self) -> bool:
        """Let it run, and say whether it then wants a chunk."""
        self.request, self._woke = None, time.perf_counter()
        self._turn.put(None)
        self._turn_over.get()
        self.seconds = self.now()
        return self.request is not None

    def _live(self, job: Job) -> None:
        self._turn.get()
        try:
            job(self)
        except BaseException as error:  # noqa: BLE001 - raised once the others have finished
            self.error = error
        self._turn_over.put(None)


def _signature(loop: Loop, given: LoopInput, *, vectorised: bool) -> Hashable:
    """Equal for chunks that can go through one call."""
    leaves, structure = jax.tree.flatten(given)
    counters = (int(given.collector.cursor), bool(given.hold_last_update)) if vectorised else None
    return loop, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), counters


def _answer(
    group: list[_MappedExecutor], mapped: Callable[..., list[LoopOutput]], width: int
) -> None:
    loops, chunks = zip(*(run.request for run in group), strict=True)
    began = time.perf_counter()
    answers: Sequence[LoopOutput | Exception]
    try:
        answers = jax.block_until_ready(mapped(loops[0], chunks, width))
    except Exception as error:  # noqa: BLE001 - each run raises it, as it would alone
        answers = [error] * len(group)
    share = (time.perf_counter() - began) / len(group)
    for run, answer in zip(group, answers, strict=True):
        run.answer = answer
        run.seconds += share


def in_turn(loop: Loop, chunks: Sequence[LoopInput], width: int) -> list[LoopOutput]:
    """Through the program of a run alone, so each has the very same results.

    Stacking the chunks for `lax.map` would save no time, and take twice as long to compile.
    """
    advance = _alone(loop)
    return [advance(*chunk) for chunk in chunks]


def at_once(loop: Loop, chunks: Sequence[LoopInput], width: int) -> list[LoopOutput]:
    """With `vmap`, which fills an accelerator. All take the steps of the shortest chunk."""
    steps = min(chunk.steps for chunk in chunks)
    padded = [*chunks, *[chunks[0]] * (width - len(chunks))]
    outputs = Shared(_at_once)(loop, [chunk._replace(steps=steps) for chunk in padded])
    if outputs[0].step_is_finite and outputs[0].metrics.finite:
        return outputs[: len(chunks)]
    return in_turn(loop, chunks, width)  # one run's fault has stopped all, and only it should stop


def _at_once(loop: Loop, chunks: list[LoopInput]) -> list[LoopOutput]:
    loop, first = loop.across(_RUNS), chunks[0]

    # A loop whose length may differ by run would copy all that it carries, at every step.
    def advance(chunk: LoopInput) -> LoopOutput:
        collector = chunk.collector._replace(cursor=first.collector.cursor)
        chunk = chunk._replace(steps=first.steps, hold_last_update=first.hold_last_update)
        return loop.advance(*chunk._replace(collector=collector))

    return _apart(jax.vmap(advance, axis_name=_RUNS)(_stacked(chunks)), len(chunks))


def _stacked(chunks: list[LoopInput]) -> LoopInput:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *chunks)


def _apart(outputs: LoopOutput, count: int) -> list[LoopOutput]:
    return [jax.tree.map(itemgetter(index), outputs) for index in range(count)]
