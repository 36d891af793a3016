"""An object's segments in recorded play, and their transforms."""

from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.skills.changepoints.segmentation import segment
from rollwright.skills.hypotheses.presence import JUMP, shown

BEFORE = 3
"""Proximity looks at a changepoint's frame, and this many before it."""
_ONWARD = 7
_PARTICLES = 16


class Scale(NamedTuple):
    """An object's own measures, for row, column and attribute, so that no setting needs units."""

    centre: Array
    spread: Array
    unit: Array
    """A usual step."""
    noise: Array
    """The deviation of a step's error."""
    correlation: Array
    """The share of that error's variance that is noise on the positions."""
    hiding: Array
    """The value that means that the object is absent, or infinity."""


class Changes(NamedTuple):
    """A row for each segment of each member. Attributes count as a third dimension of motion."""

    member: Array
    start: Array
    stop: Array
    velocity: Array
    """Its mean step."""
    onward: Array
    """The median of its first few steps."""
    earlier: Array
    """The velocity before it, and before any blend."""
    is_changepoint: Array
    """Whether it follows other motion, rather than a reset or a jump."""
    is_late: Array
    """Whether it began within the step before, which is thus a blend of two velocities."""

    def only(self, chosen: Array) -> "Changes":
        return Changes._make(column[chosen] for column in self)

    @property
    def lengths(self) -> Array:
        return self.stop - self.start

    @property
    def frames(self) -> Array:
        """Where each step of each segment begins."""
        return np.concatenate(list(map(np.arange, self.start, self.stop)))


def changes_of(members: Array, starts: Array, hiding: Array) -> tuple[Changes, Scale]:
    """Segment `(frames, members, 3)` tracks. `starts` marks the first frame after each reset."""
    is_absent, members = (members == hiding).any(2), shown(members, hiding)
    found = [
        _member(index, members[:, index], starts[1:] | is_absent[:-1, index])
        for index in range(members.shape[1])
    ]
    changes = Changes._make(map(np.concatenate, zip(*(each for each, _, _ in found), strict=True)))
    noise, correlation = max((each[1:] for each in found), key=lambda fit: fit[0].max())
    speed = _usual_speed(changes.velocity[:, :2], changes.lengths, noise)
    flips = np.abs(changes.velocity[:, 2])
    unit = np.array([speed, speed, np.median(flips[flips > 0]) if flips.any() else 1.0])
    low, high = members[~is_absent].min(0), members[~is_absent].max(0)
    measures = ((low + high) / 2, (high - low) / 2, unit, np.r_[noise, 0], np.array(correlation))
    return changes, Scale(*measures, hiding)


def _member(index: int, track: Array, is_cut: Array) -> tuple[Changes, Array, float]:
    """A step that `is_cut` is no motion."""
    steps = np.diff(track, axis=0)
    begins, noise, correlation = np.zeros(len(track), bool), np.zeros(2), 0.0
    if _moves(track[:, :2], np.r_[True, is_cut]):
        found = segment(track[:, :2], models="constant", max_particles=_PARTICLES)
        noise = np.sqrt(found.step_noise**2 + 2 * found.position_noise**2)
        correlation = float(2 * (found.position_noise**2).sum() / (noise**2).sum())
        begins[found.changepoints] = True
        velocities = np.array([each.parameters for each in found.segments])
        lengths = np.array([each.stop - each.start for each in found.segments])
        usual = _usual_speed(velocities[~is_cut[np.cumsum(lengths) - 1]], None, noise)
        is_cut = is_cut | (np.abs(steps[:, :2]) > JUMP * usual + 6 * noise).any(1)
    else:
        steps[:, :2] = 0
    flips = (steps[:, 2] != 0) & ~is_cut
    if flips.mean() > 0.5:  # a quantity that always drifts marks no event
        steps[:, 2], flips[:] = 0, False
    apart = is_cut | flips  # each such step is a segment of its own
    begins[:-1] |= apart
    begins[1:] |= apart
    begins[[0, -1]] = True
    edges = np.flatnonzero(begins)
    start, stop = (ends[~is_cut[edges[:-1]]] for ends in (edges[:-1], edges[1:]))
    sums, cuts = np.cumsum(np.r_[[[0, 0, 0]], steps], 0), np.cumsum(np.r_[0, is_cut])
    velocity = ((sums[stop] - sums[start]) / (stop - start)[:, None]).round(9)
    is_blend = _blends(start, stop, velocity)
    changes = Changes(
        np.full(len(start), index),
        start,
        stop,
        velocity,
        _first_medians(steps, start, stop),
        velocity.take(np.arange(len(start)) - 1 - np.roll(is_blend, 1), 0, mode="wrap"),
        (start >= BEFORE) & (cuts[start] == cuts[np.maximum(start - BEFORE, 0)]) & ~is_blend,
        np.roll(is_blend, 1),
    )
    return changes, noise, correlation


def _blends(start: Array, stop: Array, velocity: Array) -> Array:
    """Single steps between two other motions, as where a bounce falls within a step."""
    lengths, is_moving = stop - start, velocity[:, :2].any(1)
    is_joined = (np.roll(stop, 1) == start) & (stop == np.roll(start, -1)) & (velocity[:, 2] == 0)
    goes_on = np.roll(is_moving, 1) & np.roll(is_moving, -1)
    goes_on &= np.maximum(np.roll(lengths, 1), np.roll(lengths, -1)) > 1
    turns = (np.roll(velocity, 1, 0) != np.roll(velocity, -1, 0)).any(1)
    return (lengths == 1) & is_joined & goes_on & turns


def _first_medians(steps: Array, start: Array, stop: Array) -> Array:
    """The median of each segment's first few steps, all at once: a group has many segments."""
    frames, counts = start[:, None] + np.arange(_ONWARD), np.minimum(stop - start, _ONWARD)
    is_own = (frames < stop[:, None])[..., None]
    ordered = np.sort(np.where(is_own, steps.take(frames, 0, mode="clip"), np.inf), 1)
    return ordered[np.arange(len(start)), [(counts - 1) // 2, counts // 2]].mean(0)


def _moves(positions: Array, starts: Array) -> bool:
    """Whether it strays further within episodes than noise about one place would."""
    first = np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))
    steps = np.diff(positions, axis=0)[~starts[1:]]
    return bool(((positions - positions[first]) ** 2).sum() > 2 * (steps**2).sum())


def _usual_speed(velocities: Array, lengths: Array | None, noise: Array) -> float:
    """The median over the segments that move, or with their `lengths`, over their frames."""
    speeds = np.abs(velocities).max(1, initial=0)
    speeds = speeds if lengths is None else np.repeat(speeds, lengths)
    moving = speeds[speeds > 2 * noise.max()]
    return float(np.median(moving)) if len(moving) else 1.0
