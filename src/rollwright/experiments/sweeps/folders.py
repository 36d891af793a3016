"""The folder of a sweep, and the runs that are in it already."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError
from rollwright.experiments import yaml_files
from rollwright.experiments.claims import SEEDS
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps.variants import MOST_RUNS, seeded
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import write_file


def require_unchanged(root: Path, runs: Mapping[str, Config]) -> None:
    """Refuse to take a run with other settings for one of these."""
    for name, config in runs.items():
        folder, text = RunFolder(root / name), config.to_yaml()
        if not folder.is_begun or folder.config.read_bytes() == text.encode():
            continue
        before, now = (
            yaml_files.parse(each, name) for each in (Config.load(folder.config).to_yaml(), text)
        )
        for key in (key for key in now if before.get(key) != now[key]):
            raise SettingError(
                f"{folder.path} was run with {key}: {before.get(key)}, but the sweep now says "
                f"{now[key]}. Choose another --out, or remove the runs that are out of date."
            )


def plan_seeds(root: Path, config: Config, count: int) -> dict[str, Config]:
    """The runs of `train --seeds`, by name. One file records them, before any has a folder."""
    runs = _seeds(config, count, "--seeds")
    write_file(root / SEEDS, f"{config.to_yaml()}seeds: {len(runs)}\n".encode())
    return runs


def seeds_in(root: Path) -> dict[str, Config]:
    """Those that were planned there, and any others that have a folder."""
    runs = {}
    if (path := root / SEEDS).is_file():
        values = yaml_files.read(path)
        count = values.pop("seeds", None) if isinstance(values, dict) else None
        runs = _seeds(config_from(values, path), count, f"{path}: seeds")
    for folder in map(RunFolder, root.glob("seed-*")):
        if folder.is_begun:
            runs[folder.path.name] = Config.load(folder.config)
    return {name: runs[name] for name in sorted(runs, key=lambda name: (len(name), name))}


def config_from(values: Any, source: object) -> Config:
    """From what `Config.to_yaml` wrote, once that is parsed."""
    if not isinstance(values, dict) or not {"algorithm", "env"} <= values.keys():
        raise SettingError(f"{source} must name an algorithm and an env.")
    algorithm, env = str(values.pop("algorithm")), str(values.pop("env"))
    return Config.resolve(algorithm, env, values, preset="none")


def _seeds(config: Config, count: Any, name: str) -> dict[str, Config]:
    first, count = config.settings["seed"] or 0, checked(name, count, checks.count())
    if count > MOST_RUNS:
        raise SettingError(f"{name} must be at most {MOST_RUNS:,}, got {count:,}.")
    return seeded("", config, range(first, first + count))
