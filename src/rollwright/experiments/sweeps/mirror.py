"""Copying a run folder between machines, a piece at a time, while it is being written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rollwright.errors import StorageError
from rollwright.experiments.run_folder import RunFolder
from rollwright.storage.atomic import patiently, writing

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
