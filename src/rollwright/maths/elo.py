"""Elo ratings: a lead of 400 points means odds of ten to one."""

import numpy as np
from numpy.typing import ArrayLike


def rating(opponents: ArrayLike, points: ArrayLike) -> float:
    """The likeliest rating of a player who took these `points` (1, ½ or 0) from such opponents.

    One more draw, against the strongest, keeps it finite after a clean sweep.
    """
    opponents = np.asarray(opponents)
    opponents, earned = np.append(opponents, opponents.max()), np.asarray(points).sum() + 0.5
    low, high = opponents.min() - 4000.0, opponents.max() + 4000.0
    for _ in range(50):
        middle = (low + high) / 2
        expected = (1 / (1 + 10 ** ((opponents - middle) / 400))).sum()
        low, high = (middle, high) if expected < earned else (low, middle)
    return float(low)
