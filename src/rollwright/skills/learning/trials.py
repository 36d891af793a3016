"""Trials of whether an edge's options work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rollwright.envs.values import Array
from rollwright.evaluation.collect import Experience
from rollwright.skills.game import Game
from rollwright.skills.options.contact import Contact
from rollwright.skills.options.course import Course

_LEVEL = 0.0025  # for each look at the evidence, of which there are at most four
_NEGLIGIBLE = 1.1  # times the rate under random choice
_STRETCHES = 12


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
    is_passed: bool


def trial(game: Game, course: Course, agent: Any, rounds: Sequence[int], seed: int) -> Trial:
    """Half of a round's frames go to the options, each run for a while, and half to random choice.

    Another round follows for as long as the options are neither clearly better, nor clearly not.
    The test counts what the target does wherever the parent is. Chasing an object that goes its
    own way earns an option's reward, but does not change that count.
    """
    level, wanted = game.levels(course), {"record_info": ("option", "met", "occurred")}
    own, chance = list[Experience](), list[Experience]()
    for number, frames in enumerate(rounds):
        own_seed = seed + 2000 * number
        own.append(game.play(agent, level, frames // 2, own_seed, deterministic=True, **wanted))
        chance.append(game.play("random", level, frames // 2, own_seed + 1000, **wanted))
        met, option = _joined(own, "met"), _joined(own, "option").astype(int)
        is_active = option[:, None] == np.arange(met.shape[1])
        occurred = _joined(own, "occurred"), _joined(chance, "occurred")
        hits = [(occurred[0] * is_active).sum(1), occurred[1] @ is_active.mean(0)]
        if isinstance(course.aim, Contact):  # any contact is half the battle
            hits = [(aimed + each.any(1)) / 2 for aimed, each in zip(hits, occurred, strict=True)]
        # Neighbouring frames are alike, so the samples are stretches of them.
        ours, theirs = (
            np.array([part.mean() for part in np.array_split(each, _STRETCHES * len(own))])
            for each in hits
        )
        p_value = _p_value(ours, theirs)
        if min(p_value, _p_value(_NEGLIGIBLE * theirs, ours) / 20) < _LEVEL:
            break

    shares = is_active / is_active.sum(0).clip(min=1)
    actions = np.concatenate([each.actions.reshape(len(each), -1)[:, :1] for each in own])
    odds = [(each.sum() + 0.5) / (len(each) - each.sum() + 0.5) for each in hits]
    return Trial(
        (met * shares).sum(0),
        met.mean(0),
        _joined(chance, "met").mean(0),
        shares.T @ (actions == np.arange(getattr(course.controls.space, "n", 0))),
        float(odds[0] / odds[1]),
        p_value,
        sum(map(len, own + chance)),
        p_value < _LEVEL,
    )


def _joined(rounds: Sequence[Experience], name: str) -> Array:
    return np.concatenate([each.extras[name] for each in rounds])


def _p_value(more: Array, less: Array) -> float:
    """That the first mean is no greater than the second, by a t-test of equally many samples.

    Square roots make counts of rare events about equally variable.
    """
    more, less = np.sqrt(more), np.sqrt(less)
    error = np.sqrt((more.var(ddof=1) + less.var(ddof=1)) / len(more))
    return float(special.stdtr(2 * len(more) - 2, (less.mean() - more.mean()) / max(error, 1e-9)))
