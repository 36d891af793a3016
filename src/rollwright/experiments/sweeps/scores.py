"""The one number by which a sweep judges a run."""

import csv

from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder


def score_key(config: Config) -> str:
    """In the log: the evaluation's mean return, or its mean of `best_by`."""
    name = config.run.best_by or "reward"
    return "eval/success_rate" if name == "is_success" else f"eval/mean_{name}"


def final_score(folder: RunFolder, config: Config) -> float | None:
    """That of the last evaluation, if there was one."""
    key = score_key(config)
    try:
        with folder.progress.open(newline="", encoding="utf-8-sig") as file:
            return float([row[key] for row in csv.DictReader(file) if row.get(key)][-1])
    except (OSError, ValueError, IndexError):
        return None
