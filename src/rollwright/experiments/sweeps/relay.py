"""The Dask task: it keeps one worker process, and carries its messages and files to the sweep.

The process trains in the Dask worker's own scratch space. Being a process, it has a GIL to itself,
may start others, and can crash without harm.
"""

# mypy: allow-untyped-calls

import contextlib
import queue
import shutil
import tempfile
import time
import uuid
from pathlib import Path

import distributed

from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps import mirror
from rollwright.experiments.sweeps.pool import ENDINGS, Batch, Kind, Message
from rollwright.experiments.sweeps.processes import WorkerProcess, drained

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
        self._senders: dict[str, mirror.Sender] = {}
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
                mirror.receive(RunFolder(self._root / order.run), mirror.Piece(*order.value))
                continue
            for name in Batch(*order.value).runs if order.kind == Kind.TRAIN else ():
                self._senders[name] = mirror.Sender(RunFolder(self._root / name), in_step=True)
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

    def _copy(self, name: str, sender: mirror.Sender) -> None:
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
