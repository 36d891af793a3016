"""The one number by which a sweep judges a run."""

import numpy as np

from rollwright.errors import StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.reports.curves import read_log
from rollwright.experiments.run_folder import RunFolder
from rollwright.training.logs.logger import STEP_KEY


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
