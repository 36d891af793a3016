"""Whether one object's motion depends on another, against that other shifted in time.

A shift keeps all that each does alone, such as where it lingers, and breaks only their link.
"""

from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra
from rollwright.skills.hypotheses.changes import Changes, proximity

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
