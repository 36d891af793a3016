"""Whether an edge's options work, on episodes that they were not trained on."""

from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra
from rollwright.skills.learning.games import Game
from rollwright.skills.options.course import Course

_LEAST_ODDS = 3.0
_LEVEL, _STRETCHES = 0.01, 12


class Trial(NamedTuple):
    """Shares of frames, for each option."""

    active_rates: Array
    """That rewarded it, while it ran."""
    overall_rates: Array
    """That would have, whichever ran."""
    random_rates: Array
    """That would have, under random choice."""
    action_frequencies: Array
    """With a column for each action of its level; or none, if those are parameters."""
    odds_ratio: float
    """Of the target doing what the running option is after, against random choice."""
    p_value: float
    frames: int

    @property
    def is_passed(self) -> bool:
        return self.odds_ratio >= _LEAST_ODDS and self.p_value < _LEVEL


def trial(game: Game, course: Course, agent: Any, frames: int, seed: int) -> Trial:
    """Half of the frames go to the options, each run for a while, and half to random choice.

    The test counts what the target does wherever the parent is. Chasing an object that goes its
    own way earns an option's reward, but does not change that count.
    """
    level, wanted = game.levels(course), {"record_info": ("option", "met", "occurred")}
    own = game.play(agent, level, frames // 2, seed, deterministic=True, **wanted)
    chance = game.play("random", level, frames // 2, seed + 1000, **wanted)
    met, option = own.extras["met"], own.extras["option"].astype(int)
    is_active = option[:, None] == np.arange(met.shape[1])
    shares = is_active / is_active.sum(0).clip(min=1)
    choices = own.actions.reshape(len(own), -1)[:, :1] == np.arange(
        getattr(course.controls.space, "n", 0)
    )

    hits = (
        (own.extras["occurred"] * is_active).sum(1),
        chance.extras["occurred"] @ is_active.mean(0),
    )
    odds = [(each.sum() + 0.5) / (len(each) - each.sum() + 0.5) for each in hits]
    # Neighbouring frames are alike, so the samples are stretches of them.
    samples = ([part.mean() for part in np.array_split(each, _STRETCHES)] for each in hits)
    stats = import_extra("scipy.stats", "Skill discovery", "skills")
    return Trial(
        (met * shares).sum(0),
        met.mean(0),
        chance.extras["met"].mean(0),
        shares.T @ choices,
        float(odds[0] / odds[1]),
        float(stats.mannwhitneyu(*samples, alternative="greater").pvalue),
        len(own) + len(chance),
    )
