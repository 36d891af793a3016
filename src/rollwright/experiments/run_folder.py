"""The files of a run."""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.experiments.config import Config
from rollwright.storage.atomic import replacing, writing

CHECKPOINT_PREFIX = "model"


@contextlib.contextmanager
def exclusive(path: Path, if_taken: str, *, wait: bool = False) -> Iterator[None]:
    """Hold a lock on a file or a folder. It ends with the process."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl  # noqa: PLC0415 - not on Windows

            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise StorageError(if_taken) from None
                warnings.warn(f"{if_taken} Waiting for it.", stacklevel=1)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                pass  # some network file systems have no locks
        yield


def _made(path: Path) -> list[Path]:
    """Make a folder, and list those that are new, from it upwards. Nothing, if it was there."""
    with writing(path):
        parents = [parent for parent in path.parents if not parent.exists()]
        try:
            path.mkdir(parents=True)
        except FileExistsError as error:
            if error.filename != str(path):
                raise
            return []
    return [path, *parents]


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where each thing goes."""

    path: Path

    @classmethod
    @contextlib.contextmanager
    def chosen(cls, out: Path | None, config: Config) -> Iterator["RunFolder"]:
        """`out` if nothing is in it, or else the first free name under `runs/`.

        It is made at once, so that no other command takes the name, and removed if it stays empty.
        """
        if out is None:
            name = re.sub(r"[^\w.-]", "-", f"{config.algorithm}-{config.env}")
            paths = (Path("runs") / f"{name}-{number}" for number in itertools.count(1))
            made = next(filter(None, map(_made, paths)))
        elif not (made := _made(out)) and not (out.is_dir() and not any(out.iterdir())):
            has_runs = cls(out).is_begun or any(out.glob("seed-*/config.yaml"))
            hint = f", or go on with: rollwright resume {out}" if has_runs else "."
            raise StorageError(
                f"{out} already exists and is never overwritten. Choose another --out{hint}"
            )
        try:
            yield cls(out or made[0])
        finally:
            with contextlib.suppress(OSError):  # it holds something
                for path in made:
                    path.rmdir()

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """A folder that a run was started in."""
        if not cls(path).is_begun:
            raise StorageError(f"{path} is not a run folder: it has no config.yaml.")
        return cls(path)

    def create(self, config: Config) -> None:
        """Claim the folder. Of two processes that chose the same one, only the first succeeds."""
        with writing(self.config):
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.touch(exist_ok=False)
        with replacing(self.config) as file:
            file.write(config.to_yaml().encode())

    def prepare(self, config: Config) -> None:
        """Create it if need be, and forget any earlier failure."""
        if not self.is_begun:
            with replacing(self.config) as file:
                file.write(config.to_yaml().encode())
        with writing(self.error):
            self.error.unlink(missing_ok=True)

    def locked(self, *, wait: bool = False) -> contextlib.AbstractContextManager[None]:
        """Keep other processes from training here."""
        return exclusive(self.config, f"Another process is training in {self.path}.", wait=wait)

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
    def best(self) -> Path:
        return self.path / "best.zip"

    @property
    def task_scores(self) -> Path:
        return self.path / "tasks.csv"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"
