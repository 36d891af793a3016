"""Several runs in one process, whose chunks go through one compiled call.

Each run is the ordinary loop, with its own callbacks and sinks, in a thread of its own. The threads
are coroutines: one runs at a time, until its loop asks for a chunk. When all have asked, the
chunks are mapped.
"""

import collections
import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence

import jax

from rollwright.training import mapping
from rollwright.training.fused import Call, Fused
from rollwright.training.mapping import Result
from rollwright.training.runner import Runner

_CALL_SECONDS = 1.0  # the aim for the chunks of all the runs together

Job = Callable[[Runner], None]
"""Trains one agent, with this as its engine's runner."""


class _Member(Runner):
    """Its clock counts the run's own turns, and its share of each call."""

    def __init__(self, job: Job, chunk_seconds: float) -> None:
        self.chunk_seconds, self.seconds = chunk_seconds, 0.0
        self.request: tuple[Fused, Call] | None = None
        self.answer: Result | Exception | None = None
        self.error: BaseException | None = None
        self._turn: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._turn_over: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._woke = 0.0
        threading.Thread(target=self._live, args=[job], daemon=True).start()

    def now(self) -> float:
        return self.seconds + time.perf_counter() - self._woke

    def advance(self, fused: Fused, call: Call) -> Result:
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
            alike[mapping.signature(*member.request, vectorised=vectorised)].append(member)
        for group in alike.values():
            _answer(group, mapping.at_once if vectorised else mapping.in_turn, width)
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
