"""One command at a time may write in a folder."""

import contextlib
import itertools
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.experiments.run_folder import LOCK, RunFolder
from rollwright.storage.atomic import remove_drafts, writing
from rollwright.storage.locks import lock

SEEDS = "seeds.yaml"
"""In the folder of `train --seeds`: what was asked for."""


@contextlib.contextmanager
def claimed(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other commands out. If the folder is new, and stays empty, it is removed again."""
    with _held(folder, _make(folder), wait=wait):
        yield


@contextlib.contextmanager
def claimed_new(out: Path | None, name: str) -> Iterator[Path]:
    """The same for `out`, which must be empty; or else for the first free `runs/NAME-NUMBER`."""
    if out is None:
        paths = (default_folder(f"{name}-{number}") for number in itertools.count(1))
        made = next(filter(None, map(_make, paths)))
    else:
        made = _make(out)
    with _held(folder := out or made[0], made, wait=False):
        require_empty(folder)
        yield folder


def default_folder(name: str) -> Path:
    """Within `runs/`."""
    return Path("runs", re.sub(r"[^\w.-]", "-", name))


def require_empty(folder: Path) -> None:
    """Refuse a folder that holds anything."""
    if not folder.is_dir() or not RunFolder(folder).is_empty:
        has_runs = RunFolder(folder).is_begun or (folder / SEEDS).is_file()
        hint = f", or go on with: {resume_command(folder)}" if has_runs else "."
        raise StorageError(
            f"{folder} already exists and is never overwritten. Choose another --out{hint}"
        )


def resume_command(folder: Path) -> str:
    """As it is typed in a shell."""
    return f"rollwright resume {shlex.quote(str(folder))}"


def _make(folder: Path) -> list[Path]:
    """Make it, and list the folders that are new, from it upwards. Nothing, if it was there."""
    with writing(folder):
        parents = [parent for parent in folder.parents if not parent.exists()]
        try:
            folder.mkdir(parents=True)
        except OSError:
            if not folder.exists():
                raise
            return []
    return [folder, *parents]


@contextlib.contextmanager
def _held(folder: Path, made: list[Path], *, wait: bool) -> Iterator[None]:
    if not folder.is_dir():
        require_empty(folder)
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, made)
        with writing(folder / LOCK):
            if not stack.enter_context(lock(folder / LOCK)):
                taken = f"Another rollwright command is at work in {folder}."
                if not wait:
                    raise StorageError(f"{taken} Wait until it ends, or stop it.")
                warnings.warn(f"{taken} Waiting for it.", stacklevel=1)
                stack.enter_context(lock(folder / LOCK, wait=True))
        remove_drafts(folder)
        yield


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):  # it holds something
        for folder in folders:
            folder.rmdir()
