"""Locks between processes. They end with the process, however it ends."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Hold a lock, whose file is at `path` for that long. Gives False if another has it."""
    with contextlib.ExitStack() as stack:
        try:
            _acquire(path, wait, stack)
            is_ours = True
        except filelock.Timeout:
            is_ours = False
        yield is_ours


def _acquire(path: Path, wait: bool, stack: contextlib.ExitStack) -> None:
    try:
        stack.enter_context(filelock.FileLock(path, blocking=wait, fallback_to_soft=False))
        stack.callback(_remove, path)  # while it is held, so that a rival takes a new file
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _remove(path)  # on this file system, the lock is a file that names its holder
        stack.enter_context(filelock.SoftFileLock(f"{path}.pid", blocking=wait))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # as on Windows, where filelock removes it
        path.unlink()
