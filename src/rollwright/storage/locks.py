"""Locks on files and folders. They end with the process, however it ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def lock(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Hold the lock on something that exists. Gives False if another has it.

    Windows and some network file systems have no such locks. There, everyone gets True.
    """
    with contextlib.ExitStack() as stack:
        is_ours = True
        if sys.platform != "win32":
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
