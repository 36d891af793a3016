"""Running a target's numbered cases, and watching for crashes, hangs, imports and allocations."""

import collections
import contextlib
import dataclasses
import resource
import signal
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path
from random import Random
from unittest import mock

import psutil

import rollwright as rw
from tests.fuzzing.mutations import TRIPWIRE

_FREE_MEMORY = 2**28  # as the library is told, so that what it may rightly take is harmless
_MOST_GROWTH = 2**30
_MOST_SECONDS = 30  # of CPU time, so a busy machine does not count


class _Hang(BaseException):
    pass


@dataclasses.dataclass
class Tally:
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    failures: dict = dataclasses.field(default_factory=dict)
    """What went wrong, by the number of the case."""


def run(target, numbers):
    """A target damages a file in the working folder, reads it, and checks any result."""
    tally = Tally()
    with _watching():
        for number in numbers:
            try:
                tally.outcomes[_outcome(target, number)] += 1
            except (Exception, SystemExit, _Hang):  # noqa: BLE001 - finding these is the point
                tally.failures[number] = traceback.format_exc()
    return tally


def _outcome(target, number):
    before = _peak()
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            target(Random(f"{target.__name__} {number}"))
        outcome = "read"
    except rw.RollwrightError as error:
        if isinstance(error.__cause__, MemoryError):
            raise AssertionError("a declared size was asked for") from error
        outcome = "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        imported = sys.modules.pop(TRIPWIRE, None)
    assert imported is None, "a module that the file named was imported"
    assert _peak() - before < _MOST_GROWTH, "a declared size was allocated"
    return outcome


def _peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextlib.contextmanager
def _watching():
    def hang(*_):
        raise _Hang

    def memory():
        return types.SimpleNamespace(available=_FREE_MEMORY, total=_FREE_MEMORY)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, f"{TRIPWIRE}.py").write_text("def make(*args, **kwargs): pass")
        stack.enter_context(mock.patch.object(sys, "path", [*sys.path, folder]))
        stack.enter_context(mock.patch.object(psutil, "virtual_memory", memory))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, hang))
        limits = resource.getrlimit(resource.RLIMIT_AS)  # so that a failure spares the machine
        most = psutil.Process().memory_info().vms + 4 * _MOST_GROWTH
        if sys.platform == "linux" and limits[0] == resource.RLIM_INFINITY:
            stack.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
            resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
        yield
