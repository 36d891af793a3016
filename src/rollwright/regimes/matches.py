"""The outcome of games between two policies, Elo ratings, and the archive of champions."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rollwright.envs.values import Array
from rollwright.evaluation.evaluate import Evaluation
from rollwright.training.functions import Policy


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


class Champion(NamedTuple):
    policy: Policy
    elo: float
    step: int
    """When it was promoted."""


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """What `SelfPlay.play` gives."""

    scores: Array
    """Each game's score difference: half of one's return less the opponent's."""
    cut: Array
    """Whether each game was cut short: at `match_horizon`, or because it seemed endless."""

    @classmethod
    def _of(cls, games: Evaluation) -> "Match":
        return cls(games.info["score_difference"], games.cut)

    @property
    def wins(self) -> int:
        """Games with a score difference above 0."""
        return int((self.scores > 0).sum())

    @property
    def draws(self) -> int:
        """Games with a score difference of 0."""
        return int((self.scores == 0).sum())

    @property
    def losses(self) -> int:
        """Games with a score difference below 0."""
        return int((self.scores < 0).sum())

    @property
    def mean(self) -> float:
        """The mean score difference."""
        return float(self.scores.mean())

    @property
    def points(self) -> Array:
        """For each game, 1 for a win and ½ for a draw."""
        return (self.scores > 0) + 0.5 * (self.scores == 0)

    def __str__(self) -> str:
        tally = f"{self.wins} won, {self.draws} drawn, {self.losses} lost"
        cut = f"; {self.cut.sum()} cut short" if self.cut.any() else ""
        return f"{tally}; mean score difference {self.mean:+.2f}{cut}"
