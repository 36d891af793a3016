"""The folder of a sweep, the runs that are in it already, and their scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.reports.finding import read_log
from rollwright.experiments.run_folder import SEEDS, RunFolder
from rollwright.experiments.sweeps.variants import MOST_RUNS, seeded
from rollwright.logging.logger import STEP_KEY
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import yaml_files
from rollwright.storage.atomic import write_file


def score_key(config: Config) -> str:
    """In the log: the evaluation's mean return, or its mean of `best_by`."""
    name = config.run.best_by or "reward"
    return "eval/success_rate" if name == "is_success" else f"eval/mean_{name}"


def logged_scores(folder: RunFolder, config: Config) -> list[tuple[int, float]]:
    """The step count and the score of each evaluation."""
    key = score_key(config)
    try:
        log = read_log(folder.progress)
        steps, scores = log.named(STEP_KEY, key)
    except StorageError:
        return []
    rows = zip(np.nan_to_num(steps), scores, log.column(log.find(key) or 0), strict=True)
    return [(int(step), float(score)) for step, score, text in rows if text]  # NaN is a score


def final_score(folder: RunFolder, config: Config) -> float | None:
    """That of the last evaluation, if there was one."""
    return scores[-1][1] if (scores := logged_scores(folder, config)) else None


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
