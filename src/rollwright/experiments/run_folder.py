"""The files of a run, which one command at a time may write."""

import contextlib
import dataclasses
import filecmp
import itertools
import re
import shlex
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.config_files import START, read_saved
from rollwright.experiments.references import as_data
from rollwright.storage import yaml_files
from rollwright.storage.atomic import (
    WriteError,
    lock,
    remove,
    remove_drafts,
    replacing,
    write_file,
    writing,
)

RUNS = Path("runs")
"""Where folders go that the user has not named."""
SEEDS = "seeds.yaml"
"""In the folder of `train --seeds`: what was asked for."""


@contextlib.contextmanager
def claimed(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other commands out. If the folder is new, and stays empty, it is removed again."""
    with _held(folder, _make(folder), wait=wait):
        yield


@contextlib.contextmanager
def claimed_new(out: Path | None, name: str, within: Path = RUNS) -> Iterator[Path]:
    """The same for `out`, which must be empty; or else for the first free `NAME-NUMBER`."""
    if out is None:
        paths = (default_folder(f"{name}-{number}", within) for number in itertools.count(1))
        made = next(filter(None, map(_make, paths)))
    else:
        made = _make(out)
    with _held(folder := out or made[0], made, wait=False):
        require_empty(folder)
        yield folder


def default_folder(name: str, within: Path = RUNS) -> Path:
    """With only such letters as every system takes."""
    return within / re.sub(r"[^\w.-]", "-", name)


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


@contextlib.contextmanager
def advising(how: str) -> Iterator[None]:
    """If a file cannot be written, say how to go on."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} What was saved is safe. To go on: {how}") from error


def amend(path: Path, changes: Mapping[str, Any]) -> None:
    """Write a saved config again, with some changes."""
    write_file(path, yaml_files.dump(as_data({**read_saved(path), **changes})).encode())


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


CHECKPOINT_PREFIX = "model"
LOCK = ".rollwright.lock"
"""In a folder while a command is at work there."""


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where each thing goes."""

    path: Path

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """A folder that a run was started in."""
        if (folder := cls(path)).is_begun:
            return folder
        hint = ""
        if folder.chain.is_file():
            hint = " To go on with its chain, run the same `rollwright discover` again."
        elif path.is_dir() and folder.is_empty:
            hint = " If it was killed as it began, run the same command again."
        elif inner := min(path.glob("seed-*/config.yaml"), default=None):
            hint = f" Name one of the runs within it, such as {inner.parent}."
        raise StorageError(f"{path} is not a run folder: it has no config.yaml.{hint}")

    def create(self, config: Config) -> None:
        """Write the config, from which the run can be resumed."""
        if set(self.path.glob("[!.]*")) - {self.error}:
            raise StorageError(
                f"{self.path} holds files that are not a run's. Move them, or choose another --out."
            )
        write_file(self.config, config.to_yaml().encode())
        if config.run.start_from is not None and (source := Path(config.run.start_from)).is_file():
            with replacing(self.start) as copy, source.open("rb") as file:
                shutil.copyfileobj(file, copy)

    def require_same(self, config: Config, asker: str) -> None:
        """Refuse to take the run that is here for one with this config.

        Its code may have been mended, if it failed or has not got beyond its first step.
        """
        advice = "Choose another --out, or remove the runs that are out of date."
        source = Path(config.run.start_from or self.start)
        if self.start.is_file() and source.is_file() and not filecmp.cmp(source, self.start, False):
            raise SettingError(
                f"{self.path} started from another agent than {source} now holds. {advice}"
            )
        if not self.is_begun or self.config.read_bytes() == config.to_yaml().encode():
            return
        saved = read_saved(self.config)
        if (difference := config.difference(saved)) is not None:
            name, before, now = difference
            advice += " To extend a run, use resume --steps." * (name == "steps")
            raise SettingError(
                f"{self.path} was run with {name}: {before}, but {asker} now says {now}. {advice}"
            )
        is_mendable = not self.model.exists() and (self.error.exists() or not self.has_trained)
        if (changed := config.changed_code(saved)) and not is_mendable:
            advice += " To go on with the new code, use resume." * (not self.model.exists())
            raise SettingError(
                f"{self.path} was run with other code for {', '.join(changed)}, or with other "
                f"values in the names that the code uses. {advice}"
            )

    def prepare(self, config: Config) -> None:
        """Be ready for the run to be started, or to be tried again with its code as it is now."""
        if not self.is_begun:
            self.create(config)
        elif config.code() and (changed := config.changed_code(read_saved(self.config))):
            if not self.has_trained and self.first_checkpoint.exists():
                remove(self.first_checkpoint)
            names = (*changed, "registered", "digests")  # so that evaluation finds the same code
            amend(self.config, {k: v for k, v in config.described().items() if k in names})
        if self.error.exists():
            remove(self.error)

    @property
    def has_trained(self) -> bool:
        """Whether it has a checkpoint from after its first step."""
        return any(path != self.first_checkpoint for path in self.checkpoints.glob("*.zip"))

    @property
    def is_empty(self) -> bool:
        return all(each.name.startswith(LOCK) for each in self.path.iterdir())

    @property
    def is_begun(self) -> bool:
        return self.config.is_file()

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def progress(self) -> Path:
        return self.path / "progress.csv"

    @property
    def episodes(self) -> Path:
        return self.path / "episodes.csv"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    @property
    def curve(self) -> Path:
        return self.path / "curve.png"

    @property
    def model(self) -> Path:
        return self.path / "model.zip"

    @property
    def start(self) -> Path:
        """A copy of the agent that it fine-tunes."""
        return self.path / START

    @property
    def first_checkpoint(self) -> Path:
        return self.checkpoint_at(0)

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"{CHECKPOINT_PREFIX}_{step}_steps.zip"

    @property
    def best(self) -> Path:
        return self.path / "best.zip"

    @property
    def chain(self) -> Path:
        """In a discovery's folder."""
        return self.path / "chain.zip"

    @property
    def task_scores(self) -> Path:
        return self.path / "tasks.csv"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"
