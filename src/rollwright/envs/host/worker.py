"""The other end of `processes.py`: one environment that answers requests until its pipe closes."""

import contextlib
import os
import pickle
import signal
import sys
import traceback

import cloudpickle

from rollwright.envs.host.base import failure
from rollwright.envs.host.seeding import seed_globals
from rollwright.envs.host.separate import SingleEnv
from rollwright.errors import EnvError


def serve() -> None:
    """Read requests from standard input, and answer on what was standard output."""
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
