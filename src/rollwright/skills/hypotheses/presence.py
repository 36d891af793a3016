"""When an object is out of play: its place then means nothing, and its return is no motion."""

import numpy as np

from rollwright.envs.values import Array

JUMP = 4
"""Times the usual speed. A longer step is a respawn."""
_LEAST_JUMPS = 3


def hiding_values(members: Array, starts: Array) -> Array:
    """For row, column and attribute: the value that means absence, or infinity if none does.

    An attribute of 0 does, if the object only moves without it. So does a row or a column at which
    it waits, and that it only reaches and leaves by jumping.
    """
    before, after = (
        members[:-1][~starts[1:]].reshape(-1, 3),
        members[1:][~starts[1:]].reshape(-1, 3),
    )
    lengths, values = np.abs(after - before)[:, :2].max(1), np.full(3, np.inf)
    if not lengths.any():
        return values
    is_off, is_on = (before[:, 2] == 0) & (after[:, 2] == 0), before[:, 2] * after[:, 2] != 0
    if (before[:, 2] * after[:, 2] == 0).any() and is_on.any():
        moved = lengths[is_off].mean() if is_off.any() else 0.0
        values[2] = 0 if moved < lengths[is_on].mean() / 4 else np.inf
    is_jump = lengths > JUMP * np.median(lengths[lengths > 0])
    for axis in (0, 1):
        places, counts = np.unique(after[:, axis], return_counts=True)
        was, now = (each[:, axis] == places[counts.argmax()] for each in (before, after))
        crossings = is_jump[was != now]
        if len(crossings) >= _LEAST_JUMPS and crossings.mean() > 0.9:
            waits = (lengths[was & now] == 0).sum() > max(len(crossings), 0.9 * (was & now).sum())
            values[axis] = places[counts.argmax()] if waits else np.inf
    return values


def shown(members: Array, hiding: Array) -> Array:
    """The tracks, with an absent member where it last was, and with 0 as its attribute."""
    is_absent = (members == hiding).any(2)
    frames = np.where(is_absent, is_absent.argmin(0), np.arange(len(members))[:, None])
    tracks = np.take_along_axis(members, np.maximum.accumulate(frames)[..., None], 0)
    tracks[is_absent, 2] = 0
    return tracks
