"""The one number by which a sweep judges a run."""

import math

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
    try:
        steps, scores = read_log(folder.progress).named(STEP_KEY, score_key(config)).tolist()
    except StorageError:
        return []
    pairs = zip(steps, scores, strict=True)
    return [(int(step), score) for step, score in pairs if not math.isnan(step + score)]


def final_score(folder: RunFolder, config: Config) -> float | None:
    """That of the last evaluation, if there was one."""
    return scores[-1][1] if (scores := logged_scores(folder, config)) else None
