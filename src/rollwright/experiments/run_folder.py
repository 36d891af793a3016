"""The files of a run."""

import dataclasses
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.experiments.config import Config
from rollwright.storage.atomic import remove, write_file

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

    def forget_failure(self) -> None:
        """The run is about to be tried again."""
        if self.error.exists():
            remove(self.error)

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
