"""Environments in worker processes.

Workers are fresh interpreters that run `serve`. Forking is unsafe once JAX has threads, and
`multiprocessing`'s spawn would run the user's script again.
"""

import contextlib
import functools
import os
import pickle
import random
import signal
import subprocess
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium

from rollwright.envs.base import failure
from rollwright.envs.host.seeding import seed_globals
from rollwright.envs.host.separate import Requests, SeparateEnvs, SingleEnv
from rollwright.errors import EnvError, SettingError

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from rollwright.envs.host.processes import serve; serve()"
)
_ASIDE = ("call", "visit")  # the requests that carry users' code
Worker = subprocess.Popen[bytes]
Factory = Callable[[], Any]


def with_registrations(factories: Sequence[Factory]) -> list[Factory]:
    """The same for workers, which have not run the script that registered their ids."""
    specs: dict[tuple[str, str], bytes] = {}
    for spec in gymnasium.registry.values():
        if not str(spec.entry_point).startswith(("gymnasium.", "rollwright.")):
            with contextlib.suppress(Exception):  # it matters only if it is the one to be made
                specs[spec.id, spec.namespace or spec.name] = cloudpickle.dumps(spec)
    return [functools.partial(_make_registered, factory, specs) for factory in factories]


def _make_registered(factory: Factory, specs: dict[tuple[str, str], bytes]) -> Any:
    """Registers only what an error names, since a registration may import a large package."""
    try:
        return factory()
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        named = {key for key in specs if key[1] in str(error)}
        if not named:
            raise
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overriding environment")  # as its package is imported
        for key in named:
            with contextlib.suppress(Exception):
                spec = pickle.loads(specs[key])  # from our own parent
                gymnasium.registry.setdefault(spec.id, spec)
        return _make_registered(factory, {key: specs[key] for key in specs.keys() - named})


class ProcessEnvs(SeparateEnvs):
    """Steps all workers at once. If one fails, all are stopped; the next reset starts new ones.

    Each worker holds one of the `shares` of the environments; by default, a single one. There is
    one factory for all, or one for each worker.
    """

    backend = "subprocess"

    def __init__(
        self, factory: Factory | list[Factory], n_envs: int, shares: Sequence[range] | None = None
    ) -> None:
        try:
            factories = factory if isinstance(factory, list) else [factory]
            self._factories = [cloudpickle.dumps(each) for each in factories]
        except Exception as error:
            raise SettingError(f"The factory cannot be sent to a worker: {error}") from error
        self.n_envs = n_envs
        self._shares = shares or [range(index, index + 1) for index in range(n_envs)]
        self._seed = self._draw_seed()
        self._workers: list[Worker] = []
        weakref.finalize(self, _stop, self._workers)
        try:
            self._learn_spaces()
        except BaseException:
            self.close()
            raise

    def _draw_seed(self) -> int:
        """Constructors may draw from the global generators, so the workers' follow this one's."""
        return random.getrandbits(32)

    def _meanwhile(self, method: str, requests: Requests) -> dict[int, Any]:
        """The answers of environments that no worker holds, found while the workers find theirs."""
        return {}

    def _ask(self, method: str, requests: Requests) -> list[Any]:
        dumps = cloudpickle.dumps if method in _ASIDE else pickle.dumps  # the quicker for steps
        parts = ({i: requests[i] for i in share if i in requests} for share in self._shares)
        try:
            messages = {worker: dumps((method, part)) for worker, part in enumerate(parts) if part}
        except Exception as error:
            raise SettingError(f"The arguments cannot be sent to a worker: {error}") from error
        answers, errors = {}, list[Exception]()
        try:
            if not self._workers:
                self._start()
            for worker, message in messages.items():
                self._send(worker, message)
            try:
                answers = self._meanwhile(method, requests)
            except Exception as error:  # noqa: BLE001 - raised once the workers have answered
                errors.append(error)
            for succeeded, answer in map(self._receive, messages):
                if succeeded:
                    answers |= answer
                else:
                    index, problem, trace = answer
                    errors.append(EnvError(problem, index, f"The worker's traceback:\n{trace}"))
        except BaseException:
            _stop(self._workers, patience=0)
            raise
        if errors:
            if method not in _ASIDE:  # a misspelt attribute is no reason to lose the episodes
                _stop(self._workers)
            raise errors[0]
        return [answers[index] for index in requests]

    def _start(self) -> None:
        for worker in range(len(self._shares)):
            # In a session of its own, a worker outlives Ctrl-C long enough for the run to save.
            self._workers.append(
                subprocess.Popen(
                    [sys.executable, "-c", _START],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={**os.environ, "JAX_PLATFORMS": "cpu"},  # accelerators are the learner's
                    start_new_session=True,
                )
            )
            self._send(worker, pickle.dumps(sys.path))
        for worker, share in enumerate(self._shares):
            factory = self._factories[worker % len(self._factories)]
            self._send(worker, pickle.dumps((factory, self._seed + share.start)))

    def _send(self, worker: int, message: bytes) -> None:
        pipe = self._workers[worker].stdin
        assert pipe is not None
        with contextlib.suppress(OSError):  # a dead worker is reported when its answer is due
            pipe.write(message)
            pipe.flush()

    def _receive(self, number: int) -> tuple[bool, Any]:
        worker = self._workers[number]
        assert worker.stdout is not None
        try:
            answer: tuple[bool, Any] = pickle.load(worker.stdout)  # from our own child
        except (EOFError, pickle.UnpicklingError):
            _stop([worker])
            raise EnvError(
                f"the worker process exited with status {worker.returncode}",
                self._shares[number][0],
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
    singles: dict[int, SingleEnv] = {}
    with contextlib.suppress(EOFError, BrokenPipeError):
        factory, seed = pickle.load(requests)
        seed_globals(seed)
        while True:
            method, asked = pickle.load(requests)
            try:
                results = {}
                for index, arguments in asked.items():
                    if index not in singles:
                        singles[index] = SingleEnv(pickle.loads(factory)(), in_worker=True)
                    results[index] = getattr(singles[index], method)(*arguments)
                answer = cloudpickle.dumps((True, results))
            except Exception as error:  # noqa: BLE001 - the parent raises it
                blamed = failure(error)
                problem = blamed.problem if isinstance(blamed, EnvError) else str(blamed)
                answer = pickle.dumps((False, (index, problem, traceback.format_exc())))
            answers.write(answer)
            answers.flush()
    for single in singles.values():
        single.env.close()
