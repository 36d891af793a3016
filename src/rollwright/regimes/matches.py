"""The outcome of games between two policies, and the archive of champions."""

import dataclasses
from typing import NamedTuple

from rollwright.envs.values import Array
from rollwright.training.evaluation import Evaluation
from rollwright.training.program import Policy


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
