"""What the actions do to an object: whether anything, how soon, and which of them summon it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.skills.hypotheses.changes import Changes, Scale
from rollwright.skills.hypotheses.nearness import SHIFTS, tail
from rollwright.skills.recordings import Recording

_LONGEST_DELAY = 4
_SETTLED = 0.9  # of the full response
_LEAST_RUNS = 5
_SUMMONS_LEVEL = 1e-3


class Response(NamedTuple):
    """How a target answers its parent. All but the delay are for the root."""

    delay: int
    """Further frames until a new velocity shows in full."""
    actions: Array
    effects: Array
    """The step that each of those actions comes to, when it is held."""
    triggers: Array
    """Actions that bring some absent object into play. The level above can choose them too."""

    @classmethod
    def after(cls, delay: int) -> "Response":
        return cls(delay, np.zeros(0, int), np.zeros((0, 3)), np.zeros(0, int))


class Calls(NamedTuple):
    """What brings absent objects into play."""

    triggers: Array
    is_waiting: Array
    """For each frame: whether a game may stand still for want of one. All that it then sets in
    motion is not therefore under control."""

    @classmethod
    def of(cls, tracks: Sequence[Array], hidings: Sequence[Array], recording: Recording) -> "Calls":
        found = cls(np.zeros(0, int), np.zeros(len(recording), bool))
        for members, hiding in zip(tracks, hidings, strict=True):
            is_present = ~(members == hiding).any(2)
            if len(own := _triggers(is_present, recording.actions, recording.starts)):
                found = cls(np.union1d(found.triggers, own), found.is_waiting | ~is_present.any(1))
        return found


def influence(actions: Array, frames: Array, outcomes: Array) -> float:
    """The p-value that the actions at these frames make no difference to their rows of outcomes.

    Given the action before it, an action of random play owes nothing to the state of the game. So
    this tests cause, and not what an object happens to be doing while an action is held.
    """
    if not frames.any():
        return 1.0
    outcomes, frames = outcomes[frames > 0].astype(np.float32), frames[frames > 0]
    order = actions[frames - 1].argsort(kind="stable")
    outcomes, frames = outcomes[order], frames[order]
    _, firsts, strata = np.unique(actions[frames - 1], return_index=True, return_inverse=True)

    def standardised(table: Array) -> Array:
        means = np.add.reduceat(table, firsts) / np.bincount(strata)[:, None]
        residuals = np.float32(table - means[strata])
        return residuals / np.sqrt((residuals**2).sum(0)).clip(min=1)

    surprises = standardised(1.0 * (actions[frames, None] == np.unique(actions)))
    outcomes = standardised(outcomes)
    random = np.random.default_rng(0)
    shuffles = (np.argsort(strata + random.random(len(frames))) for _ in range(SHIFTS))
    observed, *chance = (
        len(frames) * ((surprises[each].T @ outcomes) ** 2).sum()
        for each in (np.arange(len(frames)), *shuffles)
    )
    return tail(observed, np.array(chance))


def motion_p_value(changes: Changes, labels: Array, actions: Array, calls: Calls) -> float:
    """That an action makes no difference to the cluster of each of the next few steps."""
    each = np.full(len(actions) + _LONGEST_DELAY, -1)
    each[changes.frames] = np.repeat(labels, changes.lengths)
    ahead = each[changes.frames[:, None] + np.arange(_LONGEST_DELAY)]
    is_unbroken = np.minimum.accumulate(ahead, 1) >= 0
    outcomes = (ahead[..., None] == np.arange(labels.max() + 1)) & is_unbroken[..., None]
    counts = ~calls.is_waiting[changes.frames]
    return influence(actions, changes.frames[counts], outcomes.reshape(len(ahead), -1)[counts])


def held(actions: Array, delay: int) -> Array:
    """The frames at which an action has been held for just this many before."""
    begins = np.flatnonzero(np.r_[True, actions[1:] != actions[:-1]])
    return begins[np.diff(np.r_[begins, len(actions)]) > delay] + delay


def is_at_wall(places: Array, scale: Scale) -> Array:
    """For each axis: whether a place is at an end of a range that has room between them."""
    has_room = (scale.spread > scale.unit) & np.array([True, True, False])
    return has_room & (scale.spread - np.abs(places - scale.centre) < scale.unit / 4)


def response(
    changes: Changes, track: Array, scale: Scale, actions: Array, calls: Calls
) -> Response:
    """From the steps that follow each action's start, but for those that a wall may have cut."""
    steps, kinds = np.full((len(track), 3), np.nan), np.unique(actions)
    steps[changes.frames] = track[changes.frames + 1] - track[changes.frames]
    steps[:-1][is_at_wall(track[1:], scale)] = np.nan

    def effects(delay: int) -> Array:
        frames = held(actions, delay)
        is_own, known = actions[frames] == kinds[:, None], np.isfinite(steps[frames])
        counts = 1.0 * is_own @ known
        return is_own @ np.nan_to_num(steps[frames]) / counts.clip(min=1) * (counts >= _LEAST_RUNS)

    each = [effects(delay) for delay in range(_LONGEST_DELAY + 1)]
    sizes = np.array([np.linalg.norm((table / scale.unit).std(0)) for table in each])
    delay = int((sizes >= _SETTLED * sizes.max()).argmax())
    return Response(delay, kinds, each[delay], calls.triggers)


def _triggers(is_present: Array, actions: Array, starts: Array) -> Array:
    """The actions after which an absent member soon appears, if others keep it away."""
    count = is_present.sum(1)
    frames = np.flatnonzero(count[:-3] < is_present.shape[1])
    ahead = frames[:, None] + np.arange(1, 4)
    frames, ahead = (each[~starts[ahead].any(1)] for each in (frames, ahead))
    appears = np.maximum.accumulate(count[ahead] > count[frames, None], 1)
    if not appears.any() or influence(actions, frames, appears) >= _SUMMONS_LEVEL:
        return np.zeros(0, int)
    kinds = np.unique(actions[frames])
    rates = np.array([appears[actions[frames] == each, -1].mean() for each in kinds])
    return kinds[rates >= max(rates.max() / 2, 2 * rates.min())]
