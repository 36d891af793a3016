"""Workers on a Dask cluster. Files travel through the scheduler, so no disk need be shared.

The process trains in the Dask worker's own scratch space. Being a process, it has a GIL to itself,
may start others, and can crash without harm.
"""

# mypy: allow-untyped-calls

import contextlib
import os
import pickle
import queue
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import distributed

from rollwright.errors import RollwrightError, SettingError, StorageError
from rollwright.experiments.run_folder import RunFolder, claimed
from rollwright.experiments.sweeps.processes import (
    ENDINGS,
    Batch,
    Kind,
    Message,
    Pool,
    WorkerProcess,
    drained,
)
from rollwright.storage.atomic import patiently, writing

# Copying a run folder between machines, a piece at a time, while it is being written

PIECE_BYTES = 2**22
_INCOMING = ".incoming"


class Piece(NamedTuple):
    """Part of a file; or with no data, word that the file was removed."""

    path: str
    start: int
    data: bytes | None
    is_last: bool


class Sender:
    """Remembers what the other side has."""

    def __init__(self, folder: RunFolder, *, in_step: bool) -> None:
        self._folder = folder
        self._sent = self._stamps() if in_step else {}

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        for path in self._folder.path.rglob("[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    stamps[path] = (status := path.stat()).st_size, status.st_mtime_ns
        return stamps

    @property
    def has_new_checkpoint(self) -> bool:
        return any(
            self._rank(path) and self._sent.get(path) != stamp
            for path, stamp in self._stamps().items()
        )

    def _rank(self, path: Path) -> int:
        return 2 if path == self._folder.model else int(path.parent == self._folder.checkpoints)

    def changes(self) -> Iterator[Piece]:
        """In an order that leaves a folder fit to resume, wherever the copying stops.

        A log may be ahead of a checkpoint, but not behind. So checkpoints are opened before the
        logs are, and sent after them; and `model.zip`, which marks the run as finished, is last.
        """
        stamps = self._stamps()
        with contextlib.ExitStack() as stack:
            saved = {}
            for path in sorted(filter(self._rank, stamps), key=self._rank):
                if self._sent.get(path) != stamps[path]:
                    with contextlib.suppress(FileNotFoundError):
                        saved[path] = stack.enter_context(path.open("rb"))
            latest = self._stamps()
            for path, stamp in latest.items():
                if not self._rank(path) and self._sent.get(path) != stamp:
                    with path.open("rb") as file:
                        yield from self._pieces(path, file)
                    self._sent[path] = stamp
            for path, opened in saved.items():
                yield from self._pieces(path, opened)
                self._sent[path] = stamps[path]
        for path in self._sent.keys() - stamps.keys() - latest.keys() if saved else ():
            yield Piece(self._name(path), 0, None, True)
            del self._sent[path]

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()

    def _pieces(self, path: Path, file: BinaryIO) -> Iterator[Piece]:
        start, is_last = 0, False
        while not is_last:
            data = file.read(PIECE_BYTES)
            is_last = len(data) < PIECE_BYTES
            yield Piece(self._name(path), start, data, is_last)
            start += len(data)


def receive(folder: RunFolder, piece: Piece) -> None:
    """Take in a piece. A file appears, whole, with its last one."""
    path, incoming = folder.path / piece.path, folder.path / _INCOMING
    if not path.resolve().is_relative_to(folder.path.resolve()):
        raise StorageError(f"{piece.path} is not within {folder.path}.")
    with writing(path):
        if piece.data is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with incoming.open("ab" if piece.start else "wb") as file:
            file.write(piece.data)
            file.flush()
            os.fsync(file.fileno())
        if piece.is_last:
            patiently(lambda: incoming.replace(path))


# On the cluster

BACKLOG = 16
"""Messages in a queue beyond which files wait, since queues live in the scheduler's memory."""
PAUSE = 0.2


class _AbandonedError(Exception):
    """The sweep has let go of this task, or was killed."""


def relay(inbox_name: str) -> None:
    """Work for the sweep that reads this queue, until it has no more to do."""
    scratch = tempfile.TemporaryDirectory(dir=distributed.get_worker().local_directory)
    with scratch as root, contextlib.suppress(_AbandonedError):
        _Relay(inbox_name, Path(root)).run()


class _Relay:
    def __init__(self, inbox_name: str, root: Path) -> None:
        worker = distributed.get_worker()
        self._client, self._root = distributed.get_client(), root
        self._task, self._address = worker.get_current_task(), worker.address
        self._name = uuid.uuid4().hex  # Dask runs a task again if its machine is lost
        self._inbox = distributed.Queue(inbox_name, self._client)
        self._orders = distributed.Queue(self._name, self._client)
        self._news: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._senders: dict[str, Sender] = {}
        self._checked_at = time.monotonic()

    def run(self) -> None:
        process = WorkerProcess(self._root, self._news.put)
        try:
            self._say(Message(Kind.ARRIVED, value=(self._task, self._address)))
            while self._pass_down(process) and self._pass_up():
                if time.monotonic() - self._checked_at > 1:
                    self._check_wanted()
                    for name, sender in self._senders.items():
                        if sender.has_new_checkpoint:
                            self._copy(name, sender)
        finally:
            process.kill()
            self._orders.close()
            self._inbox.close()

    def _pass_down(self, process: WorkerProcess) -> bool:
        for order in map(Message._make, self._orders.get(batch=True)):
            if order.kind == Kind.LEAVE:
                return False
            if order.kind == Kind.FILE:
                receive(RunFolder(self._root / order.run), Piece(*order.value))
                continue
            for name in Batch(*order.value).runs if order.kind == Kind.TRAIN else ():
                self._senders[name] = Sender(RunFolder(self._root / name), in_step=True)
            process.send(order)
        return True

    def _pass_up(self) -> bool:
        for heard in drained(self._news, PAUSE):
            message = heard
            if heard.kind == Kind.BLOCKED:  # this machine's disk is no reason to stop the others
                message = Message(Kind.LOST, value=f"{self._address}: {heard.value.rstrip('.')}")
            ended = [message.run] if message.kind in ENDINGS else []
            for name in list(self._senders) if message.kind == Kind.LOST else ended:
                self._copy(name, self._senders.pop(name))
                shutil.rmtree(self._root / name, ignore_errors=True)
            self._say(message)
            if message.kind == Kind.LOST:
                return False
        return True

    def _copy(self, name: str, sender: Sender) -> None:
        for piece in sender.changes():
            while self._inbox.qsize() > BACKLOG:
                time.sleep(PAUSE)
                self._check_wanted()
            self._say(Message(Kind.FILE, name, tuple(piece)))

    def _say(self, message: Message) -> None:
        self._inbox.put((self._name, str(message.kind), *message[1:]))

    def _check_wanted(self) -> None:
        if self._task not in self._client.processing([self._address])[self._address]:
            raise _AbandonedError
        self._checked_at = time.monotonic()


# In the sweep's process

_MOST_SPARE_TASKS = 256  # they wait for room, and tell an adaptive cluster that it should grow


class _Hired(NamedTuple):
    task: str
    address: str
    orders: distributed.Queue


class ClusterPool(Pool):
    """One worker for each thread of the cluster, up to `limit`."""

    def __init__(self, root: Path, address: str, limit: int | None) -> None:
        self._root, self._address, self._limit = root, address, limit or 2**31
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SettingError(f"Cannot reach a Dask scheduler at {address}: {error}.") from None
        self._inbox = distributed.Queue(f"rollwright-{uuid.uuid4().hex}", self._client)
        self._tasks: dict[str, distributed.Future[None]] = {}
        self._hired: dict[str, _Hired] = {}
        self._arrived: set[str] = set()
        self._has_warned = False
        self._threads, self._checked_at = sum(self._client.nthreads().values()), time.monotonic()

    @property
    def size(self) -> int:
        return min(self._threads, self._limit)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError):
                raise
            raise RollwrightError(
                f"The scheduler at {self._address} is gone. Run the sweep again to go on."
            ) from error

    def hire(self, count: int) -> None:
        count = min(count, self._limit, self._threads + _MOST_SPARE_TASKS)
        with self._connected():
            while len(self._tasks) < count:
                key = f"rollwright_worker-{uuid.uuid4().hex}"
                self._tasks[key] = self._client.submit(relay, self._inbox.name, key=key)
            at_work = {hired.task for hired in self._hired.values()}
            for key in [key for key in self._tasks if key not in at_work]:
                if len(self._tasks) > count:
                    self._tasks.pop(key).release()

    def send(self, worker: str, message: Message) -> None:
        if (hired := self._hired.get(worker)) is None:
            return
        with self._connected():
            for name in message.value.runs if message.kind == Kind.TRAIN else ():
                for piece in Sender(RunFolder(self._root / name), in_step=False).changes():
                    while hired.orders.qsize() > BACKLOG:
                        time.sleep(PAUSE)
                        if hired.task not in self._client.processing().get(hired.address, ()):
                            return
                    hired.orders.put((str(Kind.FILE), name, tuple(piece)))
            value = tuple(message.value) if message.kind == Kind.TRAIN else message.value
            hired.orders.put((str(message.kind), message.run, value))
            if message.kind == Kind.LEAVE:
                self._let_go(worker)

    def receive(self) -> list[tuple[str, Message]]:
        with self._connected():
            missing, failures = self._stopped()  # first, so that their last words are heard
            items = self._inbox.get(batch=True)
            news = [heard for name, *rest in items for heard in self._hear(name, Message(*rest))]
            for name in (name for name in missing if name in self._hired):
                news.append(self._lose(name, failures.get(self._hired[name].task)))
            for task in failures.keys() - self._arrived:
                news += self._never_arrived(task, failures[task])
        if not items:
            time.sleep(PAUSE)
        return news

    def _hear(self, worker: str, message: Message) -> Iterator[tuple[str, Message]]:
        if message.kind == Kind.ARRIVED:
            task, address = message.value
            for name in [name for name, hired in self._hired.items() if hired.task == task]:
                yield self._lose(name)
            if task in self._tasks:
                self._arrived.add(task)
                self._hired[worker] = _Hired(task, address, distributed.Queue(worker, self._client))
        elif worker not in self._hired:
            return  # its runs are another's by now
        elif message.kind == Kind.FILE:
            with claimed(path := self._root / message.run):
                receive(RunFolder(path), Piece(*message.value))
        else:
            if message.kind == Kind.LOST:
                self._let_go(worker)
            yield worker, message

    def _stopped(self) -> tuple[list[str], dict[str, str]]:
        """The workers whose tasks have stopped, and why tasks failed. It looks once a second."""
        if time.monotonic() - self._checked_at < 1:
            return [], {}
        self._threads, self._checked_at = sum(self._client.nthreads().values()), time.monotonic()
        running, failures = self._client.processing(), {}
        for key, future in list(self._tasks.items()):
            if future.done():
                del self._tasks[key]
                if future.status == "error":
                    failures[key] = _cause(future.exception())
        missing = [
            name
            for name, hired in self._hired.items()
            if hired.task in failures or hired.task not in running.get(hired.address, ())
        ]
        return missing, failures

    def _never_arrived(self, task: str, cause: str) -> list[tuple[str, Message]]:
        """It counts against the sweep only while no other worker is there to carry on."""
        if not self._hired:
            return [(task, Message(Kind.LOST, value=f"its Dask task failed with {cause}"))]
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"A worker did not start: {cause}. The others go on.", stacklevel=1)
        return []

    def _lose(self, worker: str, cause: str | None = None) -> tuple[str, Message]:
        """Unless it failed, its task stays, for Dask to run elsewhere."""
        hired = self._hired.pop(worker)
        hired.orders.get(batch=True)
        hired.orders.close()
        how = "was lost" if cause is None else f"failed with {cause}"
        return worker, Message(Kind.LOST, value=f"the Dask worker at {hired.address} {how}")

    def _let_go(self, worker: str) -> None:
        hired = self._hired.pop(worker)
        hired.orders.close()
        self._tasks.pop(hired.task, None)

    def close(self) -> None:
        with contextlib.suppress(RollwrightError), self._connected():
            for worker in list(self._hired):
                self.send(worker, Message(Kind.LEAVE))
            self._inbox.close()
        self._client.close()


def _cause(error: Any) -> str:
    """Why a task failed. One that cannot be imported or unpacked ends the sweep."""
    cause = f"{type(error).__name__}: {error}".rstrip(".")
    if isinstance(error, ImportError | pickle.UnpicklingError) or "deserializ" in cause.lower():
        raise RollwrightError(
            f"A worker cannot run on the cluster: {cause}. The scheduler and the workers need "
            'this version of rollwright, with its "sweeps" extra.'
        ) from error
    return cause
