"""Whether an object's changepoints come near a parent more often than when that is shifted in time.

A shift keeps all that each does alone, such as where it lingers, and breaks only their link.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from rollwright.envs.values import Array
from rollwright.skills.hypotheses.changes import BEFORE, Changes, Scale

SHIFTS = 100
_RADII = (0.01, 0.03, 0.1, 0.2, 0.4)  # as quantiles of the distances under shifts
_FOLLOWING, _LEAST_FOLLOWING = 0.4, 50  # the share and count by which like steps pass opposed ones
_TELLING = 2.0  # deviations
_ANY_TIMES = 4000


def proximity(frames: Array, member: Array, members: Array, parent: Array) -> Array:
    """A member's least offset from the parent, at each of these frames or just before it."""
    frames = frames[:, None] - np.arange(BEFORE + 1)
    offsets = members[frames, member[:, None], :2] - parent[frames, :2]
    return offsets[np.arange(len(offsets)), np.abs(offsets).sum(2).argmin(1)]


class Nearness(NamedTuple):
    """L1 distances from the parent at the target's changepoints."""

    observed: Array
    shifted: Array
    """With a row for each shift."""
    usual: Array
    """At other frames in which it is present."""

    @classmethod
    def of(cls, changes: Changes, members: Array, parent: Array, scale: Scale) -> "Nearness":
        random, count = np.random.default_rng(0), len(parent)
        shifts = random.integers(count // 10, count - count // 10, SHIFTS)
        places = changes.start, changes.member, members
        offsets = [proximity(*places, np.roll(parent, shift, 0)) for shift in (0, *shifts)]
        frames, member = random.integers(count, size=_ANY_TIMES), np.resize(places[1], _ANY_TIMES)
        is_present = (members[frames, member, 2] != 0) | np.isinf(scale.hiding).all()
        usual = proximity(frames, member, members, parent)[is_present]
        distances = np.abs(offsets).sum(2)
        return cls(distances[0], distances[1:], np.abs(usual).sum(1))

    def only(self, chosen: Array) -> "Nearness":
        return Nearness(self.observed[chosen], self.shifted[:, chosen], self.usual)

    def following_p_value(self, radius: float) -> float:
        """That changepoints are at most twice as frequent within this radius as elsewhere.

        An object that follows the parent is often near it, and so are its changepoints.
        """
        share = ((self.usual <= radius).sum() + 1) / (len(self.usual) + 1)
        near = (self.observed <= radius).sum()
        return float(special.bdtrc(near - 1, len(self.observed), 2 * share / (1 + share)))

    def excess(self, *radii: float) -> Array:
        """How far the count within the best radius passes its mean under shifts, in deviations.

        The first is as observed, and the rest are for each shift.
        """
        tried = radii or np.quantile(self.shifted, _RADII)
        counts = (np.r_[[self.observed], self.shifted][..., None] <= tried).sum(1)
        mean = counts[1:].mean(0)
        variance = np.maximum(counts[1:].var(0), mean * (1 - mean / len(self.observed))).clip(min=1)
        return ((counts - mean) / np.sqrt(variance)).max(1).clip(min=0)

    def reach(self) -> float:
        """The radius within which changepoints most exceed what chance would put there."""
        radii = np.sort(self.observed)
        expected = np.searchsorted(np.sort(self.shifted, None), radii, "right") / SHIFTS
        return float(radii[(np.searchsorted(radii, radii, "right") - expected).argmax()])


def contact_test(changes: Changes, nearness: Nearness, scale: Scale) -> tuple[float, float]:
    """The p-value that changepoints are no nearer than chance has them; and their reach.

    Each outgoing direction is counted apart, since what follows a miss is further than by chance.
    """
    signs = np.sign(changes.onward) * (np.abs(changes.onward) > scale.unit / 4)
    ways = np.unique(signs, return_inverse=True, axis=0)[1].ravel()
    excesses = np.array([nearness.only(ways == way).excess() for way in range(ways.max() + 1)])
    observed, *chance = (excesses**2).sum(0)
    is_telling = excesses[:, 0] >= min(_TELLING, excesses[:, 0].max())
    return tail(observed, np.array(chance)), nearness.only(is_telling[ways]).reach()


def can_meet(members: Array, parent: Array) -> bool:
    """Whether their ranges come close. If not, any link between them is by way of a third."""
    own, theirs = members[..., :2].reshape(-1, 2), parent[:, :2]
    gap = np.maximum(own.min(0) - theirs.max(0), theirs.min(0) - own.max(0)).max()
    return bool(gap <= max(np.ptp(own, axis=0).max(), np.ptp(theirs, axis=0).max()) / 3)


def follows(members: Array, parent: Array) -> bool:
    """Whether it moves as the parent does even from afar, which no contact explains."""
    gaps = np.abs(members[1:, :, :2] - parent[1:, None, :2]).sum(2)
    is_far = gaps > np.median(gaps)
    own, theirs = (np.sign(np.diff(each[..., :2], axis=0)) for each in (members, parent[:, None]))
    agreement = (own * theirs)[is_far]
    return bool((agreement.sum(0) > _FOLLOWING * np.abs(agreement).sum(0) + _LEAST_FOLLOWING).any())


def tail(observed: float, shifted: Array) -> float:
    """Under a gamma distribution with the shifts' moments, never tighter than a Poisson count's."""
    mean = max(shifted.mean(), 1.0)
    variance = max(shifted.var(), mean)
    return float(special.gammaincc(mean**2 / variance, max(observed, 0) * mean / variance))
