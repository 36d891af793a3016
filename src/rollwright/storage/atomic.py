"""Change a file all at once or not at all, and lock it against other processes."""

import contextlib
import errno
import glob
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock

from rollwright.errors import StorageError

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


PathLike = str | os.PathLike[str]
T = TypeVar("T")

_LONGEST_NAME = 200  # bytes, beyond which the name of a file beside it could be too long
_PAUSES = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 1, 1)  # seconds, between tries of a file that is in use


class WriteError(StorageError):
    """The disk is full, say, or the folder read-only. What was saved before is unharmed."""


class RefusedError(WriteError):
    """The file is in use, as on Windows while a spreadsheet has it open. That may pass."""


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn the system's errors into one that names the file."""
    try:
        yield
    except OSError as error:
        kind = RefusedError if _is_refusal(error) else WriteError
        raise kind(f"Cannot write {path}: {error.strerror or error}.") from error


def patiently(action: Callable[[], T]) -> T:
    """Try for a few seconds: a virus scanner or a viewer may hold a file for a moment."""
    for pause in _PAUSES:
        try:
            return action()
        except OSError as error:
            if not _is_refusal(error):
                raise
        time.sleep(pause)
    return action()


def _is_refusal(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno == errno.EBUSY


def hidden_beside(path: Path, suffix: str) -> Path:
    """The name of a file that serves this one."""
    name = path.name if len(os.fsencode(path.name)) <= _LONGEST_NAME else path.name[:50]
    return path.parent / f".{name}{suffix}"


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty file beside `path`, which is synced and renamed to it if the block succeeds."""
    draft = hidden_beside(path, f".{os.urandom(4).hex()}.draft")
    with writing(path):
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(path.parent, glob.escape(hidden_beside(path, "").name[1:]))
        with lock(_lock_of(draft), wait=True):
            draft.touch(exist_ok=False)
            try:
                yield draft
                patiently(lambda: _sync(draft, os.O_WRONLY))
                patiently(lambda: draft.replace(path))
            finally:
                draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        _sync(path.parent, os.O_RDONLY)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The same, open for writing."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file


def write_file(path: Path, content: bytes) -> None:
    """Replace a file's content."""
    with replacing(path) as file:
        file.write(content)


def refresh(path: Path, content: bytes) -> None:
    """The same, for a summary that a run keeps up to date, and that is no reason to stop it."""
    spare = spare_for(path)
    try:
        write_file(path, content)
    except RefusedError as error:
        write_file(spare, content)
        warnings.warn(f"{error} What it should hold is in {spare}.", stacklevel=1)
    else:
        with contextlib.suppress(OSError):
            spare.unlink()


def spare_for(path: Path) -> Path:
    """Where to put what a file that stays in use cannot take."""
    return path.with_stem(f"{path.stem}.unwritten")


def append(path: Path, content: bytes) -> None:
    """Add to a file. If that fails, it keeps none of the addition; if we are killed, it may."""
    with writing(path):
        file = patiently(lambda: path.open("ab"))
        size = file.tell()
        try:
            with file:
                file.write(content)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise


def ends_in_mid_line(path: Path) -> bool:
    """Whether what is appended to this file would join its last line."""
    if not (path.is_file() and path.stat().st_size):
        return False
    with patiently(lambda: path.open("rb")) as file:
        file.seek(-1, os.SEEK_END)
        return file.read() not in b"\r\n"


def remove(path: Path) -> None:
    """Remove a file, if there is one."""
    with writing(path):
        patiently(lambda: path.unlink(missing_ok=True))


def require_own_page(page: Path, beginning: str, others: Iterable[Path]) -> None:
    """A page and its files may only replace those of an earlier page, which began in this way."""
    with writing(page):
        if page.is_file() and page.read_bytes().startswith(beginning.encode()):
            return
        if path := next(filter(Path.exists, (page, *others)), None):
            raise StorageError(
                f"{path} is not from an earlier report, and is left as it is. Move it away, or "
                "choose another folder."
            )
    write_file(page, beginning.encode())  # first, so that a report that was cut short is known


def require_writable(path: Path) -> None:
    """Raise now what saving there would raise later, if the folder is read-only or full."""
    with writing(path), tempfile.TemporaryFile(dir=path.parent) as file:
        file.write(b"\0")


def remove_drafts(folder: Path, pattern: str = "*") -> None:
    """Remove those that killed processes have left, of the files whose names match the pattern."""
    left = folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.draft*")  # and their locks
    for draft in {each.with_name(each.name.rpartition(".draft")[0] + ".draft") for each in left}:
        with contextlib.suppress(OSError), lock(_lock_of(draft)) as is_abandoned:
            if is_abandoned:
                draft.unlink(missing_ok=True)


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.lock")


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
