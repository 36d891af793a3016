"""An agent that other threads use while it trains, or that a forked process inherits."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rollwright.errors import RollwrightError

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
