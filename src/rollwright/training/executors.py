"""The ways to make a run's compiled call: alone, on several devices, or beside other runs.

Between calls the parameters rest on the first device, so nothing else need know of the others.

Seeds and the numbers among the hyperparameters are arguments of that program, so runs that differ
in nothing else share it.

Each run is the ordinary loop, with its own callbacks and sinks, in a thread of its own. The threads
are coroutines: one runs at a time, until its loop asks for a chunk. When all have asked, the
chunks are mapped.
"""

import collections
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rollwright.compilation.sharing import shared
from rollwright.errors import SettingError
from rollwright.learners.actor_critic import ActorCriticLearner
from rollwright.learners.base import Learner
from rollwright.maths.sharding import DEVICES
from rollwright.training.compiled.collector import Collector
from rollwright.training.compiled.loop import (
    DONATED,
    Call,
    Collected,
    CompiledLoop,
    Givens,
    Updated,
)
from rollwright.training.compiling import sized
from rollwright.transition import Transition


def find_device(name: str) -> Any:
    """The device that SB3 would call `name`."""
    if name == "auto":
        return jax.config.values["jax_default_device"] or jax.devices()[0]
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        present = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        raise SettingError(f"There is no device {name!r}. JAX has: {present}.") from None


@shared(2, DONATED)
def _advance(fused: CompiledLoop, mesh: Mesh, *arguments: Any) -> tuple[Collected, Updated]:
    return fused.advance(*arguments)


class Devices:
    """`count` of them, from `first` on. Refuses what cannot be shared evenly among them."""

    def __init__(self, first: Any, count: int, learner: Learner, n_envs: int) -> None:
        if not isinstance(learner, ActorCriticLearner):
            raise SettingError(
                f"n_devices={count} shares out whole rollouts, which PPO and A2C learn from, but "
                f"{type(learner).__name__.removesuffix('Learner')} cannot. Give each device "
                "seeds of its own instead, with --seeds."
            )
        for what, size in {"n_envs": n_envs, **learner.batch_sizes(n_envs)}.items():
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

    def advance(self, fused: CompiledLoop, call: Call) -> tuple[Collected, Updated]:
        """`CompiledLoop.advance`. The environments stay spread over the devices."""
        collector, givens = call.collector, call.givens
        episodes, memory = self._put((collector.episodes, collector.memory), DEVICES)
        origins, rollout, acting = self._put(
            (collector.origins, collector.rollout, givens.acting), None, DEVICES
        )
        clock, cursor, state, update, variables = self._put(
            (collector.clock, collector.cursor, call.state, givens.update, givens.variables)
        )
        call = call._replace(
            state=state,
            collector=Collector(origins, clock, cursor, episodes, memory, rollout),
            givens=Givens(acting, update, variables),
        )
        with jax.set_mesh(self.mesh):
            collected, updated = _advance(fused, self.mesh, *call)
        return collected, updated._replace(state=jax.device_put(updated.state, self._first))

    def update(
        self, update: Callable[..., Any], arrays: Any, numbers: Any, rollout: Transition, key: Any
    ) -> Any:
        """The host driver's compiled update, on a rollout that Python has collected."""
        arrays, rollout = self._put(arrays), self._put(rollout, None, DEVICES)
        with jax.set_mesh(self.mesh):
            arrays, *rest = update(arrays, None, numbers, rollout, key)
        return jax.device_put(arrays, self._first), *rest

    def _put(self, tree: Any, *axes: str | None) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec(*axes)))


class Runner:
    """That of a run with the process to itself."""

    chunk_seconds = 0.4
    """The aim, so that signals and the display are served within a second."""

    def now(self) -> float:
        """A clock of the seconds that the run has cost."""
        return time.perf_counter()

    def advance(self, fused: CompiledLoop, call: Call) -> tuple[Collected, Updated]:
        """Run a chunk, or the start of one."""
        return sized(CompiledLoop.advance, fused.program.size, DONATED)(fused, *call)


Result = tuple[Collected, Updated]

_RUNS = "runs"


def signature(fused: CompiledLoop, call: Call, *, vectorised: bool) -> Hashable:
    """Equal for chunks that can go through one call."""
    leaves, structure = jax.tree.flatten(call)
    counters = (int(call.collector.cursor), bool(call.hold_last_update)) if vectorised else None
    return fused, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), counters


def in_turn(fused: CompiledLoop, calls: Sequence[Call], width: int) -> list[Result]:
    """With `lax.map`, which gives each run the bits that it would have alone.

    Chunks of no steps fill the `width`, so that one compilation serves any number up to it.
    """
    idle = calls[0]._replace(steps=np.int32(0), hold_last_update=np.True_)
    compiled = sized(_in_turn, fused.program.size)
    return compiled(fused, [*calls, *[idle] * (width - len(calls))])[: len(calls)]


def at_once(fused: CompiledLoop, calls: Sequence[Call], width: int) -> list[Result]:
    """With `vmap`, which fills an accelerator. All take the steps of the shortest chunk."""
    steps = min(call.steps for call in calls)
    padded = [call._replace(steps=steps) for call in (*calls, *[calls[0]] * (width - len(calls)))]
    results = sized(_at_once)(fused, padded)[: len(calls)]
    if all(part.sound for part in results[0]):
        return results
    return in_turn(fused, calls, width)  # one run's fault has stopped all, and only it should stop


def _in_turn(fused: CompiledLoop, calls: list[Call]) -> list[Result]:
    return _apart(jax.lax.map(lambda call: fused.advance(*call), _stacked(calls)), len(calls))


def _at_once(fused: CompiledLoop, calls: list[Call]) -> list[Result]:
    fused = dataclasses.replace(fused, collecting=dataclasses.replace(fused.collecting, axis=_RUNS))
    first = calls[0]

    # A loop whose length may differ by run would copy all that it carries, at every step.
    def advance(call: Call) -> Result:
        collector = call.collector._replace(cursor=first.collector.cursor)
        shared = {"steps": first.steps, "hold_last_update": first.hold_last_update}
        return fused.advance(*call._replace(collector=collector, **shared))

    return _apart(jax.vmap(advance, axis_name=_RUNS)(_stacked(calls)), len(calls))


def _stacked(calls: list[Call]) -> Call:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls)


def _apart(results: Any, count: int) -> list[Result]:
    return [jax.tree.map(itemgetter(index), results) for index in range(count)]


_CALL_SECONDS = 1.0  # the aim for the chunks of all the runs together

Job = Callable[[Runner], None]
"""Trains one agent, with this as its engine's runner."""


class _Member(Runner):
    """Its clock counts the run's own turns, and its share of each call."""

    def __init__(self, job: Job, chunk_seconds: float) -> None:
        self.chunk_seconds, self.seconds = chunk_seconds, 0.0
        self.request: tuple[CompiledLoop, Call] | None = None
        self.answer: Result | Exception | None = None
        self.error: BaseException | None = None
        self._turn: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._turn_over: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._woke = 0.0
        threading.Thread(target=self._live, args=[job], daemon=True).start()

    def now(self) -> float:
        return self.seconds + time.perf_counter() - self._woke

    def advance(self, fused: CompiledLoop, call: Call) -> Result:
        self.request = fused, call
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


def run_together(jobs: Sequence[Job], width: int, *, vectorised: bool) -> None:
    """Do at most `width` jobs. Runs with a replay cannot be `vectorised`."""
    everyone = members = [_Member(job, _CALL_SECONDS / len(jobs)) for job in jobs]
    while members := [member for member in members if member.take_turn()]:
        alike: dict[Hashable, list[_Member]] = collections.defaultdict(list)
        for member in members:
            assert member.request is not None
            alike[signature(*member.request, vectorised=vectorised)].append(member)
        for group in alike.values():
            _answer(group, at_once if vectorised else in_turn, width)
    for error in filter(None, (member.error for member in everyone)):
        raise error


def _answer(group: list[_Member], mapped: Callable[..., list[Result]], width: int) -> None:
    programs, calls = zip(*(member.request for member in group), strict=True)
    began = time.perf_counter()
    answers: Sequence[Result | Exception]
    try:
        answers = jax.block_until_ready(mapped(programs[0], calls, width))
    except Exception as error:  # noqa: BLE001 - each run raises it, as it would alone
        answers = [error] * len(group)
    share = (time.perf_counter() - began) / len(group)
    for member, answer in zip(group, answers, strict=True):
        member.answer = answer
        member.seconds += share
