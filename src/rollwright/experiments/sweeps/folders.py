"""The folder of a sweep, and the runs that are in it already."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from rollwright.errors import SettingError
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder, exclusive
from rollwright.storage.atomic import writing


@contextlib.contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Make the folder, and keep other sweeps out of it."""
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    with exclusive(root, f"Another sweep is running in {root}."):
        yield


def require_unchanged(root: Path, runs: Mapping[str, Config]) -> None:
    """Refuse to take a run with other settings for one of these."""
    for name, config in runs.items():
        folder, text = RunFolder(root / name), config.to_yaml()
        if not folder.is_begun or folder.config.read_bytes() == text.encode():
            continue
        before, now = map(yaml.safe_load, (Config.load(folder.config).to_yaml(), text))
        for key in (key for key in now if before.get(key) != now[key]):
            raise SettingError(
                f"{folder.path} was run with {key}: {before.get(key)}, but the sweep now says "
                f"{now[key]}. Choose another --out, or remove the runs that are out of date."
            )


def runs_in(root: Path) -> dict[str, Config]:
    """Those of `train --seeds`, by name."""
    folders = sorted(root.glob("seed-*"), key=lambda path: (len(path.name), path.name))
    return {
        folder.path.name: Config.load(folder.config)
        for folder in map(RunFolder, folders)
        if folder.is_begun
    }
