"""The one number by which a sweep judges a run."""

from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder
from rollwright.training.logs.logger import STEP_KEY
from rollwright.training.logs.tables import read_rows


def score_key(config: Config) -> str:
    """In the log: the evaluation's mean return, or its mean of `best_by`."""
    name = config.run.best_by or "reward"
    return "eval/success_rate" if name == "is_success" else f"eval/mean_{name}"


def logged_scores(folder: RunFolder, config: Config) -> list[tuple[int, float]]:
    """The step count and the score of each evaluation."""
    key = score_key(config)
    try:
        rows = (row for row in read_rows(folder.progress) if key in row)
        return [(int(row.get(STEP_KEY) or 0), float(row[key])) for row in rows]
    except (OSError, ValueError):
        return []


def final_score(folder: RunFolder, config: Config) -> float | None:
    """That of the last evaluation, if there was one."""
    return scores[-1][1] if (scores := logged_scores(folder, config)) else None
