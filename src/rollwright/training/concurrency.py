"""What may interrupt training: signals, other threads, and forks."""

import contextlib
import contextvars
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, Self, TypeVar

from rollwright.errors import RollwrightError

_GRACE_SECONDS = 1.0

_DEFERRING = contextvars.ContextVar["DeferredSignals | None"]("deferring", default=None)


class Interrupted(KeyboardInterrupt):
    """Abandons a callback's work, so that training can stop and save."""


def give_way() -> None:
    """For work that is safe to abandon, such as evaluation: do not keep a signal waiting long."""
    if (signals := _DEFERRING.get()) is not None and signals.is_overdue:
        raise Interrupted


class DeferredSignals:
    """Notes the first signal, and lets a second Ctrl-C through."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None: set outside Python, for good
                    self._earlier[number] = signal.signal(number, self._note)
        self._token = _DEFERRING.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _DEFERRING.reset(self._token)
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received, self._received_at = signal.Signals(number), time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether a signal has waited as long as it should."""
        return self.received is not None and time.monotonic() - self._received_at > _GRACE_SECONDS

    def deliver(self, advice: str) -> None:
        """After leaving the block: do what the signal would have done, with `finally` honoured."""
        if self.received is None:
            return
        handler = self._earlier[self.received]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)
        elif self.received == signal.SIGINT:
            raise KeyboardInterrupt(advice)
        else:
            raise SystemExit(128 + self.received)


P = ParamSpec("P")
R = TypeVar("R")

_first_process: dict[str, int] = {}


def refuse_fork() -> None:
    """A fork copies JAX's state but not its threads, so the next computation would never end."""
    if _first_process.setdefault("id", os.getpid()) != os.getpid():
        raise RollwrightError(
            "Agents cannot run in a process that was forked after its parent made one, since JAX "
            'would hang. Start it with multiprocessing.get_context("spawn"), and load the agent '
            "there."
        )


class Turns:
    """A reentrant lock on an agent, which `learn` lets go of whenever it calls its callbacks."""

    def __init__(self) -> None:
        # Whoever waits holds the door, so a thread that lets go cannot get straight back in.
        self._door, self._lock = threading.Lock(), threading.Lock()
        self._holder: int | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """A block in which no other thread uses the agent."""
        refuse_fork()
        if self._holder == threading.get_ident():
            yield
            return
        self._take()
        try:
            yield
        finally:
            self._give()

    def offered_during(self, function: Callable[P, R]) -> Callable[P, R]:
        """The function, during which other threads may have a turn."""

        def offering(*args: P.args, **kwargs: P.kwargs) -> R:
            self._give()
            try:
                return function(*args, **kwargs)
            finally:
                self._take()

        return offering

    def _take(self) -> None:
        with self._door:
            self._lock.acquire()
        self._holder = threading.get_ident()

    def _give(self) -> None:
        if self._holder == threading.get_ident():  # Ctrl-C may have cut `_take` short
            self._holder = None
            self._lock.release()
