"""The folder of a sweep, the runs that are in it already, and their scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config, read_saved
from rollwright.experiments.reports.finding import read_log
from rollwright.experiments.run_folder import SEEDS, RunFolder
from rollwright.experiments.sweeps.variants import MOST_RUNS, seeded
from rollwright.logging.logger import STEP_KEY
from rollwright.settings import checks
from rollwright.settings.declaration import checked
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


def plan_seeds(root: Path, config: Config, count: int) -> dict[str, Config]:
    """The runs of `train --seeds`, by name. One file records them, before any has a folder."""
    runs = _seeds(config, count, "--seeds")
    for folder in (RunFolder(root / name) for name in sorted(_begun_in(root))):
        seed = read_saved(folder.config).get("seed")
        folder.require_same(runs.get(folder.path.name) or config.replace(seed=seed), "the call")
    write_file(root / SEEDS, f"{config.to_yaml()}seeds: {len(runs)}\n".encode())
    return runs


def seeds_in(root: Path, code: Mapping[str, Any] | None = None) -> dict[str, Config]:
    """Those that were planned there, and any others that have a folder."""
    runs = {}
    if (path := root / SEEDS).is_file():
        values = read_saved(path)
        count = values.pop("seeds", None)
        runs = _seeds(Config.from_saved(values, path, code), count, f"{path}: seeds")
    for name in _begun_in(root):
        config = Config.load(RunFolder(root / name).config, code)
        if name not in runs or config.described() != runs[name].described():
            runs[name] = config  # those that agree keep the same objects, and so train together
    return {name: runs[name] for name in sorted(runs, key=lambda name: (len(name), name))}


def _begun_in(root: Path) -> set[str]:
    return {path.name for path in root.glob("seed-*") if RunFolder(path).is_begun}


def _seeds(config: Config, count: Any, name: str) -> dict[str, Config]:
    first, count = config.settings["seed"] or 0, checked(name, count, checks.count())
    if count > MOST_RUNS:
        raise SettingError(f"{name} must be at most {MOST_RUNS:,}, got {count:,}.")
    return seeded("", config, range(first, first + count))
