"""Workers as processes of this machine. Messages are lines of JSON on their standard streams."""

import abc
import contextlib
import enum
import importlib.util
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil


class Kind(enum.StrEnum):
    """What a message is about."""

    # To a worker
    TRY = enum.auto()
    """Build the agent of the parcel in `value`, and answer TRIED or REFUSED."""
    TRAIN = enum.auto()
    """Finish the runs of the `Batch` in `value`."""
    HALT = enum.auto()
    """Save a checkpoint of `run`, and leave it."""
    LEAVE = enum.auto()

    # From a worker
    READY = enum.auto()
    TRIED = enum.auto()
    """`value` is the agent's `Traits`."""
    REFUSED = enum.auto()
    PROGRESS = enum.auto()
    """`value` is the step count."""
    EVALUATED = enum.auto()
    """`value` is the step count and the score."""
    FINISHED = enum.auto()
    HALTED = enum.auto()
    FAILED = enum.auto()
    """`value` is one line on the cause, and the whole error."""
    BLOCKED = enum.auto()
    """A file of the run cannot be written, and `value` says why. That is not the run's fault."""
    LOST = enum.auto()
    """The worker is gone, and `value` says how."""

    # Between machines
    ARRIVED = enum.auto()
    FILE = enum.auto()
    """`value` is a `Piece` of one of the run's files."""


ENDINGS = (Kind.FINISHED, Kind.HALTED, Kind.FAILED)


class Message(NamedTuple):
    """Plain data. A run's name is the path of its folder within the sweep's."""

    kind: str
    run: str = ""
    value: Any = None


class Traits(NamedTuple):
    """What decides how runs of one kind are shared out, and how they will train."""

    width: int
    """How many can be mapped in one compiled program."""
    accelerators: int
    vectorised: bool
    code_path: str
    """Native kernels or plain JAX, in words."""


class Batch(NamedTuple):
    """Runs for one worker to train together."""

    runs: list[str]
    width: int
    vectorised: bool
    device: int
    parcel: str
    """Their configs."""


class Pool(abc.ABC):
    """Workers that come and go. Each says READY whenever it has nothing to do."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many workers there is room for now."""

    @abc.abstractmethod
    def hire(self, count: int) -> None:
        """Have this many workers in all, as soon as there is room."""

    @abc.abstractmethod
    def send(self, worker: str, message: Message) -> None:
        """If the worker is gone, that comes out of `receive`."""

    @abc.abstractmethod
    def receive(self) -> list[tuple[str, Message]]:
        """What the workers have said, after waiting a moment if that is nothing.

        When a run's ending comes out, its files are in the sweep's folder.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Stop every worker."""


T = TypeVar("T")

_MOST_THREADS = 8  # of the native kernels, as in a run by itself

_PLUGINS = ("jax_plugins", "libtpu")
_ASK = "import jax; print(jax.default_backend(), jax.local_device_count())"

# Cores are chosen before the imports, since NumPy and XLA size their thread pools by them.
_START = """
import gc, importlib, json, os, sys
sys.path[:], root, cores = json.loads(sys.argv[1])
if cores:
    os.sched_setaffinity(0, cores)
gc.set_threshold(100_000, 20, 100)
from rollwright.compilation.interpreter import importing, on_roomy_stack
worker = importing(importlib.import_module, "rollwright.experiments.sweeps.worker")
on_roomy_stack(worker.serve, root)
gc.freeze()
"""


class WorkerProcess:
    """When its input ends, as it does if we are killed, it saves its runs and exits."""

    def __init__(
        self,
        root: Path,
        listener: Callable[[Message], None],
        cores: Sequence[int] = (),
        threads: int = 1,
    ) -> None:
        defaults = {"ROLLWRIGHT_THREADS": str(threads), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps([sys.path, str(root), cores])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**defaults, **os.environ},  # workers share the cores, and may share a GPU
            start_new_session=True,  # Ctrl-C is for us to pass on
        )
        self._reader = threading.Thread(target=self._read, args=[listener], daemon=True)
        self._reader.start()

    def _read(self, listener: Callable[[Message], None]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in (line for line in lines if line.endswith(b"\n")):
                listener(Message(*json.loads(line)))
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        listener(Message(Kind.LOST, value=f"its process ended: {cause}"))

    def send(self, message: Message) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        with contextlib.suppress(OSError, ValueError):  # it is gone, and the reader says so
            if message.kind == Kind.LEAVE:
                pipe.close()
            else:
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def unpin(self) -> None:
        """Let it move to any of our cores."""
        if hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(psutil.Error, OSError):  # it, or a thread, has just ended
                for thread in psutil.Process(self._process.pid).threads():
                    os.sched_setaffinity(thread.id, usable_cores())

    def wait(self) -> None:
        self._reader.join()

    def kill(self) -> None:
        self._process.kill()
        self.send(Message(Kind.LEAVE))
        self.wait()


def drained(source: queue.SimpleQueue[T], patience: float) -> list[T]:
    """All that it holds, after waiting up to so many seconds for the first."""
    items = []
    with contextlib.suppress(queue.Empty):
        items.append(source.get(timeout=patience))
        while True:
            items.append(source.get_nowait())
    return items


def usable_cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usual_workers(devices: Iterable[str]) -> int:
    """For runs on these `devices`: one for each core or GPU, and one for all TPUs."""
    cores = len(usable_cores())
    has_plugin = any(map(importlib.util.find_spec, _PLUGINS))
    if not has_plugin or all(name.startswith("cpu") for name in devices):
        return cores
    # In a process of its own, which lets go of what it has found.
    found = subprocess.run([sys.executable, "-P", "-c", _ASK], capture_output=True, check=False)
    match found.stdout.decode().split()[-2:]:
        case ["tpu", _]:
            return 1
        case ["gpu", count]:
            return min(int(count), cores)
    return cores


class LocalPool(Pool):
    """Each worker keeps to its own cores: small networks are quickest on one."""

    def __init__(self, root: Path, size: int) -> None:
        self._root, self._size = root, size
        self._numbers = itertools.count()
        self._seats: dict[str, int] = {}
        self._workers: dict[str, WorkerProcess] = {}
        self._inbox: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()

    @property
    def size(self) -> int:
        return self._size

    def hire(self, count: int) -> None:
        while len(self._seats) < min(count, self._size):
            self._start(
                str(next(self._numbers)), min({*range(self._size)} - {*self._seats.values()})
            )

    def _start(self, name: str, seat: int) -> None:
        cores = usable_cores()
        share = cores[seat :: self._size]
        can_pin = hasattr(os, "sched_setaffinity") and self._size <= len(cores)
        self._seats[name] = seat
        self._workers[name] = WorkerProcess(
            self._root,
            lambda message: self._inbox.put((name, message)),
            share if can_pin else (),
            min(max(len(share), 1), _MOST_THREADS),
        )

    def send(self, worker: str, message: Message) -> None:
        if worker not in self._seats:
            return  # it was lost, and the caller has yet to hear of that
        self._workers[worker].send(message)
        if message.kind == Kind.LEAVE:
            del self._seats[worker]
            for other in self._seats:  # a core is free, and another program may be on theirs
                self._workers[other].unpin()

    def receive(self) -> list[tuple[str, Message]]:
        news = []
        for worker, message in drained(self._inbox, patience=0.2):
            if message.kind == Kind.LOST:
                self._workers.pop(worker).kill()
                if self._seats.pop(worker, None) is None:
                    continue  # it was told to leave
            news.append((worker, message))
        return news

    def close(self) -> None:
        try:
            for process in self._workers.values():
                process.send(Message(Kind.LEAVE))
            for process in self._workers.values():
                process.wait()
        finally:  # after a second Ctrl-C
            for process in self._workers.values():
                process.kill()
