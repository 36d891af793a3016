"""Environments in worker processes, one each.

Workers are fresh interpreters that run `serve`. Forking is unsafe once JAX has threads, and
`multiprocessing`'s spawn would run the user's script again.
"""

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from rollwright.envs.base import failure
from rollwright.envs.host.seeding import seed_globals
from rollwright.envs.host.separate import Requests, SeparateEnvs, SingleEnv
from rollwright.errors import EnvError, SettingError

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from rollwright.envs.host.processes import serve; serve()"
)
Worker = subprocess.Popen[bytes]


class ProcessEnvs(SeparateEnvs):
    """Steps all workers at once. If one fails, all are stopped; the next reset starts new ones."""

    backend = "subprocess"

    def __init__(self, factory: Callable[[], Any], n_envs: int) -> None:
        try:
            self._factory = cloudpickle.dumps(factory)
        except Exception as error:
            raise SettingError(f"The factory cannot be sent to a worker: {error}") from error
        self.n_envs = n_envs
        # Constructors may draw from the global generators, so the workers' follow from this one's.
        self._seed = random.getrandbits(32)
        self._workers: list[Worker] = []
        weakref.finalize(self, _stop, self._workers)
        try:
            self._learn_spaces()
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, requests: Requests) -> list[Any]:
        dumps = cloudpickle.dumps if method == "call" else pickle.dumps  # the quicker for steps
        try:
            messages = {index: dumps((method, arguments)) for index, arguments in requests.items()}
        except Exception as error:
            raise SettingError(f"The arguments cannot be sent to a worker: {error}") from error
        try:
            if not self._workers:
                self._start()
            for index, message in messages.items():
                self._send(index, message)
            answers = [self._receive(index) for index in requests]
        except BaseException:
            _stop(self._workers, patience=0)
            raise
        for index, (succeeded, answer) in zip(requests, answers, strict=True):
            if not succeeded:
                if method != "call":  # a misspelt attribute is no reason to lose the episodes
                    self.close()
                raise EnvError(answer[0], index, f"The worker's traceback:\n{answer[1]}")
        return [answer for _, answer in answers]

    def _start(self) -> None:
        for index in range(self.n_envs):
            # In a session of its own, a worker outlives Ctrl-C long enough for the run to save.
            self._workers.append(
                subprocess.Popen(
                    [sys.executable, "-c", _START],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            )
            self._send(index, pickle.dumps(sys.path))
        for index in range(self.n_envs):
            self._send(index, pickle.dumps((self._factory, self._seed + index)))

    def _send(self, index: int, message: bytes) -> None:
        pipe = self._workers[index].stdin
        assert pipe is not None
        with contextlib.suppress(OSError):  # a dead worker is reported when its answer is due
            pipe.write(message)
            pipe.flush()

    def _receive(self, index: int) -> tuple[bool, Any]:
        worker = self._workers[index]
        assert worker.stdout is not None
        try:
            answer: tuple[bool, Any] = pickle.load(worker.stdout)  # from our own child
        except (EOFError, pickle.UnpicklingError):
            _stop([worker])
            raise EnvError(
                f"the worker process exited with status {worker.returncode}", index
            ) from None
        return answer

    def close(self) -> None:
        _stop(self._workers)


def _stop(workers: list[Worker], patience: float = 2.0) -> None:
    """Close the pipes, which ends a healthy worker, and kill any that stays."""
    stopping: Sequence[Worker] = list(workers)
    workers.clear()
    for worker in stopping:
        for pipe in (worker.stdin, worker.stdout):
            with contextlib.suppress(OSError):
                assert pipe is not None
                pipe.close()
    for worker in stopping:
        try:
            worker.wait(patience)
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()


def serve() -> None:
    """In a worker: read requests from standard input, and answer on what was standard output."""
    # Schedulers signal every process, and the parent must save. SIG_IGN would reach simulators too.
    signal.signal(signal.SIGTERM, lambda *_: None)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the environment prints must stay out of the answers
    single = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        factory, seed = pickle.load(requests)
        seed_globals(seed)
        while True:
            method, arguments = pickle.load(requests)
            try:
                single = single or SingleEnv(pickle.loads(factory)(), in_worker=True)
                answer = cloudpickle.dumps((True, getattr(single, method)(*arguments)))
            except Exception as error:  # noqa: BLE001 - the parent raises it
                blamed = failure(error)
                problem = blamed.problem if isinstance(blamed, EnvError) else str(blamed)
                answer = pickle.dumps((False, (problem, traceback.format_exc())))
            answers.write(answer)
            answers.flush()
    if single is not None:
        single.env.close()
