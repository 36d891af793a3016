"""Change a file all at once, or not at all."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rollwright.errors import StorageError
from rollwright.storage.locks import lock

PathLike = str | os.PathLike[str]

_LONGEST_NAME = 230  # bytes, beyond which a draft's name could be too long


class WriteError(StorageError):
    """The disk is full, say, or the folder read-only. What was saved before is unharmed."""


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn the system's errors into one that names the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty file beside `path`, which is synced and renamed to it if the block succeeds."""
    name = path.name if len(os.fsencode(path.name)) <= _LONGEST_NAME else path.name[:50]
    draft = path.parent / f".{name}.{os.urandom(4).hex()}.draft"
    with writing(path):
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(path.parent, glob.escape(name))
        draft.touch(exist_ok=False)
        try:
            with lock(draft, wait=True):
                yield draft
                _sync(draft, os.O_WRONLY)
                draft.replace(path)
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


def append(path: Path, content: bytes) -> None:
    """Add to a file. If that fails, it keeps none of the addition; if we are killed, it may."""
    with writing(path):
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise


def require_writable(path: Path) -> None:
    """Raise now what saving there would raise later, if the folder is read-only or full."""
    with writing(path), tempfile.TemporaryFile(dir=path.parent) as file:
        file.write(b"\0")


def remove_drafts(folder: Path, pattern: str = "*") -> None:
    """Remove those that killed processes have left, of the files whose names match the pattern."""
    for draft in folder.glob(f".{pattern}.????????.draft"):
        with contextlib.suppress(OSError), lock(draft) as is_abandoned:
            if is_abandoned:
                draft.unlink()


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
