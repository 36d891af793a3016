"""The files of a run."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.experiments.config import Config
from rollwright.storage.atomic import replacing, writing

CHECKPOINT_PREFIX = "model"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where each thing goes."""

    path: Path

    @classmethod
    def choose(cls, out: Path | None, config: Config) -> "RunFolder":
        """`out` if nothing is in it, or else the first free name under `runs/`."""
        if out is not None:
            if out.exists() and not (out.is_dir() and not any(out.iterdir())):
                hint = (
                    f", or go on with: rollwright resume {out}" if cls(out).config.exists() else "."
                )
                raise StorageError(
                    f"{out} already exists and is never overwritten. Choose another --out{hint}"
                )
            return cls(out)
        name = re.sub(r"[^\w.-]", "-", f"{config.algorithm}-{config.env}")
        paths = (Path("runs") / f"{name}-{number}" for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """A folder that a run was started in."""
        if not cls(path).config.is_file():
            raise StorageError(f"{path} is not a run folder: it has no config.yaml.")
        return cls(path)

    def create(self, config: Config) -> None:
        """Claim the folder. Of two processes that chose the same one, only the first succeeds."""
        with writing(self.config):
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.touch(exist_ok=False)
        with replacing(self.config) as file:
            file.write(config.to_yaml().encode())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training here. The lock ends with the process."""
        with self.config.open("rb") as file:
            if sys.platform != "win32":
                import fcntl  # noqa: PLC0415 - not on Windows

                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StorageError(f"Another process is training in {self.path}.") from None
                except OSError:
                    pass  # some network file systems have no locks
            yield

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
