"""An object's segments in recorded play, their transforms, and what its motion depends on.

A shift keeps all that each does alone, such as where it lingers, and breaks only their link.
"""

from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra
from rollwright.skills.changepoints.segmentation import segment

BEFORE = 3
"""Proximity looks at a changepoint's frame, and this many before it."""
_ONWARD = 7
_JUMP = 4  # times the usual speed; such a step is a respawn, not motion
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


class Changes(NamedTuple):
    """A row for each segment of each member. Attributes count as a third dimension of motion."""

    member: Array
    start: Array
    stop: Array
    velocity: Array
    """Its mean step."""
    onward: Array
    """The median of its first few steps."""
    is_changepoint: Array
    """Whether it follows other motion, rather than a reset or a jump."""

    def only(self, chosen: Array) -> "Changes":
        return Changes._make(column[chosen] for column in self)

    @property
    def lengths(self) -> Array:
        return self.stop - self.start

    @property
    def frames(self) -> Array:
        """Where each step of each segment begins."""
        return np.concatenate(list(map(np.arange, self.start, self.stop)))


def changes_of(members: Array, starts: Array) -> tuple[Changes, Scale]:
    """Segment `(frames, members, 3)` tracks. `starts` marks the first frame after each reset."""
    found = [_member(index, members[:, index], starts) for index in range(members.shape[1])]
    changes = Changes._make(map(np.concatenate, zip(*(each for each, _, _ in found), strict=True)))
    noise, correlation = max((each[1:] for each in found), key=lambda fit: fit[0].max())
    speed = _usual_speed(changes.velocity[:, :2], changes.lengths, noise)
    flips = np.abs(changes.velocity[:, 2])
    unit = np.array([speed, speed, np.median(flips[flips > 0]) if flips.any() else 1.0])
    low, high = members.min((0, 1)), members.max((0, 1))
    measures = ((low + high) / 2, (high - low) / 2, unit, np.r_[noise, 0], np.array(correlation))
    return changes, Scale(*measures)


def _member(index: int, track: Array, starts: Array) -> tuple[Changes, Array, float]:
    steps, is_cut = np.diff(track, axis=0), starts[1:].copy()
    begins, noise, correlation = np.zeros(len(track), bool), np.zeros(2), 0.0
    if _moves(track[:, :2], starts):
        found = segment(track[:, :2], models="constant", max_particles=_PARTICLES)
        noise = np.sqrt(found.step_noise**2 + 2 * found.position_noise**2)
        correlation = float(2 * (found.position_noise**2).sum() / (noise**2).sum())
        begins[found.changepoints] = True
        velocities = np.array([each.parameters for each in found.segments])
        lengths = np.array([each.stop - each.start for each in found.segments])
        usual = _usual_speed(velocities[~is_cut[np.cumsum(lengths) - 1]], None, noise)
        is_cut |= (np.abs(steps[:, :2]) > _JUMP * usual + 6 * noise).any(1)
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
    changes = Changes(
        np.full(len(start), index),
        start,
        stop,
        ((sums[stop] - sums[start]) / (stop - start)[:, None]).round(9),
        _first_medians(steps, start, stop),
        (start >= BEFORE) & (cuts[start] == cuts[np.maximum(start - BEFORE, 0)]),
    )
    return changes, noise, correlation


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


def action_counts(changes: Changes, actions: Array) -> Array:
    """How often each action was begun in each segment. Held for longer, it may meet a wall."""
    is_new = np.r_[True, actions[1:] != actions[:-1]]
    begun = (actions[:, None] == np.unique(actions)) & is_new[:, None]
    sums = np.cumsum(np.r_[0 * begun[:1], begun], 0)
    return sums[changes.stop] - sums[changes.start]


def proximity(changes: Changes, members: Array, parent: Array) -> Array:
    """The target's least offset from the parent, at each segment's start or just before it."""
    frames = changes.start[:, None] - np.arange(BEFORE + 1)
    offsets = members[frames, changes.member[:, None], :2] - parent[frames, :2]
    return offsets[np.arange(len(offsets)), np.abs(offsets).sum(2).argmin(1)]


_SHIFTS = 100
_RADII = (0.01, 0.03, 0.1, 0.2)  # as quantiles of the distances under shifts


class Nearness(NamedTuple):
    """L1 distances from the parent at the target's changepoints."""

    observed: Array
    shifted: Array
    """With a row for each shift."""

    @classmethod
    def of(cls, changes: Changes, members: Array, parent: Array) -> "Nearness":
        parents = [np.roll(parent, shift, 0) for shift in (0, *_shifts(len(parent)))]
        distances = np.abs([proximity(changes, members, each) for each in parents]).sum(2)
        return cls(distances[0], distances[1:])

    def only(self, chosen: Array) -> "Nearness":
        return Nearness(self.observed[chosen], self.shifted[:, chosen])

    def p_value(self, *radii: float) -> float:
        """That so many changepoints would be this near by chance, at the best of the radii."""
        tried = radii or np.quantile(self.shifted, _RADII)
        each = [_tail(int((self.observed <= r).sum()), (self.shifted <= r).sum(1)) for r in tried]
        return min(min(each) * len(each), 1.0)

    def reach(self) -> float:
        """The radius within which changepoints most exceed what chance would put there."""
        radii = np.sort(self.observed)
        expected = np.searchsorted(np.sort(self.shifted, None), radii, "right") / _SHIFTS
        return float(radii[(np.searchsorted(radii, radii, "right") - expected).argmax()])


def action_p_value(labels: Array, actions: Array) -> float:
    """That frames' velocity clusters would share so much information with actions by chance."""
    _, actions = np.unique(actions, return_inverse=True)
    shape = labels.max() + 1, actions.max() + 1

    def information(shift: int) -> float:
        cells = np.ravel_multi_index((labels, np.roll(actions, shift)), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        expected = counts.sum(0) * counts.sum(1)[:, None] / len(labels)
        seen = counts > 0
        return 2 * float((counts[seen] * np.log(counts[seen] / expected[seen])).sum())

    return _tail(information(0), np.array([information(each) for each in _shifts(len(labels))]))


def _shifts(frames: int) -> Array:
    return np.random.default_rng(0).integers(frames // 10, frames - frames // 10, _SHIFTS)


def _tail(observed: float, shifted: Array) -> float:
    """Under a gamma distribution with the shifts' moments, never tighter than a Poisson count's."""
    mean = max(shifted.mean(), 1.0)
    variance = max(shifted.var(), mean)
    special = import_extra("scipy.special", "Skill discovery", "skills")
    return float(special.gammaincc(mean**2 / variance, max(observed, 0) * mean / variance))
