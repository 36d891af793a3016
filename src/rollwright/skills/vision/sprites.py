"""The objects that move: how each kind looks, and following them from one frame to the next."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from rollwright.envs.values import Array
from rollwright.skills.vision.scenery import CONTRAST, Blobs, Scenery, apart

LONG_GONE = 1000
_IMPOSSIBLE = 1e6
_LONGEST_HIDDEN = 3  # frames for which a moving object is believed to be behind another
_LEAST_PART = 4  # pixels of a sprite that can be told within a larger blob, with no other clue
_SHADE = 1.5 * CONTRAST  # within which a colour is a kind's own


class Kinds(NamedTuple):
    """A row for each kind of sprite, the largest first."""

    sizes: Array
    areas: Array
    colours: Array
    masses: Array
    palettes: Array
    """Its commonest colours, some of them perhaps repeated."""
    homes: Array
    """The box within which its centre has been seen."""
    speeds: Array
    """Its longer steps."""
    blinks: Array
    """Frames for which it tends to flicker out of sight."""
    counts: Array
    """How many may be there at once."""

    def only(self, chosen: Array) -> "Kinds":
        return Kinds._make(column[chosen] for column in self)


def is_like(blobs: Blobs, colours: Array, masses: Array) -> Array:
    """For each look and each blob: whether they agree in colour, or would but for blurring."""
    is_as_heavy = apart(blobs.masses, masses[:, None]) <= np.abs(masses).max(1)[:, None] / 5
    return (apart(blobs.colours, colours[:, None]) <= _SHADE) | is_as_heavy


def growth(sizes: Array, usual: Array) -> Array:
    """For each usual size, each size and each axis: the share by which it is over a pixel off."""
    change = sizes - usual[:, None]
    return np.sign(change) * (np.abs(change) - 1).clip(min=0) / usual[:, None]


def outside(places: Array, boxes: Array) -> Array:
    """For each box and each place: how far beyond it, on the worse axis."""
    beyond = np.maximum(boxes[:, None, :2] - places, places - boxes[:, None, 2:])
    return beyond.max(2).clip(min=0)


class Follower:
    """Its memory has a row for each member: a place, a step, and the frames since it was seen."""

    def __init__(self, kinds: Kinds, scenery: Scenery) -> None:
        self._scenery = scenery
        self._kinds = np.repeat(np.arange(len(kinds.counts)), kinds.counts)
        self._own = own = kinds.only(self._kinds)
        self._reach = 2 * own.speeds + own.sizes.min(1) + 2
        self._range = own.sizes.max(1) + max(scenery.background.shape[:2]) / 4

    def blank(self) -> Array:
        memory = np.zeros((len(self._reach), 5), np.float32)
        memory[:, :2] = (self._own.homes[:, :2] + self._own.homes[:, 2:]) / 2
        memory[:, 4] = LONG_GONE
        return memory

    def is_present(self, memory: Array) -> Array:
        return memory[:, 4] <= self._own.blinks

    def follow(self, memory: Array, frame: Array, mask: Array) -> Array:
        """The memory after a frame, whose foreground this uses up."""
        places, steps, unseen = memory[:, :2], memory[:, 2:4], memory[:, 4]
        was_there, blobs = self.is_present(memory), self._scenery.blobs(frame, mask)
        expected = places + steps * was_there[:, None]
        found = np.full_like(places, np.nan)
        costs = self._costs(blobs, places, expected, was_there)
        is_spare = np.ones(len(blobs.areas), bool)
        for member, blob in zip(*linear_sum_assignment(costs), strict=True):
            if costs[member, blob] < _IMPOSSIBLE:
                found[member] = self._centre(member, blobs.boxes[blob], expected[member], mask)
                is_spare[blob] = blobs.areas[blob] > self._own.areas[member]

        is_hidden = np.zeros(len(places), bool)
        if np.isnan(found[was_there | is_spare.any(), 0]).any():
            is_hidden = self._find_the_rest(found, memory, blobs.only(is_spare), frame, mask)

        is_seen, after = ~np.isnan(found[:, :1]), memory.copy()
        goes_on = is_hidden | (unseen < self._own.blinks)
        after[:, :2] = np.where(is_seen, found, np.where(goes_on[:, None], expected, places))
        is_near = np.abs(after[:, :2] - places).max(1) <= self._reach
        after[:, 2:4] = (after[:, :2] - places) * (was_there & is_near)[:, None]
        # A hidden one counts down from 0, and so stays present.
        gone = np.where(is_hidden, np.minimum(unseen, 0) - 1, np.maximum(unseen, 0) + 1)
        after[:, 4] = np.where(is_seen[:, 0], 0, gone.clip(-LONG_GONE, LONG_GONE))
        return after

    def _find_the_rest(
        self, found: Array, memory: Array, spare: Blobs, frame: Array, mask: Array
    ) -> Array:
        """Fill in those that are parts of blobs. Returns which are hidden behind something."""
        covered, was_there = mask.copy(), self.is_present(memory)
        is_hidden, is_missing = np.zeros(len(found), bool), np.isnan(found[:, 0])
        for member in np.flatnonzero(~is_missing).tolist():
            self._erase(member, found[member], frame, mask)
        may_turn_up = self._own.areas >= _LEAST_PART
        for member in np.flatnonzero(is_missing).tolist():
            if not (was_there[member] or may_turn_up[member]):
                continue
            near = memory[member, :2] + memory[member, 2:4] if was_there[member] else None
            found[member] = self._search(member, near, spare, frame, mask)
            if not np.isnan(found[member, 0]):
                self._erase(member, found[member], frame, mask)
            elif was_there[member]:
                is_hidden[member] = self._is_behind(member, memory[member], covered)
            else:  # nor will any other of its kind
                may_turn_up &= self._kinds != self._kinds[member]
        return is_hidden

    def _costs(self, blobs: Blobs, places: Array, expected: Array, was_there: Array) -> Array:
        """Of each member's being each blob. One that is on its way may have changed its looks."""
        own, centres = self._own, blobs.centres
        grown, is_alike = growth(blobs.sizes, own.sizes), is_like(blobs, own.colours, own.masses)
        misfit = np.abs(grown).max(2)
        gaps = [np.abs(centres - each[:, None]).max(2) for each in (places, expected)]
        is_near = was_there[:, None] & (np.minimum(*gaps) <= self._reach[:, None])
        strays = outside(centres, own.homes) / self._range[:, None]
        goes_on = is_near & np.where(is_alike, grown.max(2) <= 0.5, misfit == 0)
        goes_on &= (blobs.areas * 8 >= own.areas[:, None]) | (misfit == 0)
        turns_up = is_alike & (grown.max(2) <= 0.25) & (misfit <= 0.5) & (strays <= 1)
        travel = np.where(is_near, gaps[1] / self._reach[:, None], 2 + strays)
        return np.where(goes_on | turns_up, travel + 4 * misfit + 2 * ~is_alike, _IMPOSSIBLE)

    def _centre(self, member: int, box: Array, expected: Array, mask: Array) -> Array:
        """Of a sprite whose blob may be cut off by something, or joined to something."""
        size, centre = self._own.sizes[member], (box[:2] + box[2:]) / 2
        lack = size - (box[2:] - box[:2])
        if not lack.any():
            return centre
        if (lack <= 0).all():
            return _best_place(mask[box[0] : box[2], box[1] : box[3]], box[:2], size, centre)[0]
        for axis in np.flatnonzero(lack > 0).tolist():
            before, after = (self._is_cut(box, axis, side) for side in (0, 1))
            if before and after:
                centre[axis] += np.clip(
                    expected[axis] - centre[axis], -lack[axis] / 2, lack[axis] / 2
                )
            else:
                centre[axis] += (after - before) * lack[axis] / 2
        return centre

    def _is_cut(self, box: Array, axis: int, side: int) -> int:
        inside, beyond = (box[axis + 2] - 1, box[axis + 2]) if side else (box[axis], box[axis] - 1)
        across = slice(box[1 - axis], box[3 - axis])

        def line(index: int) -> tuple[slice, slice]:
            along = slice(max(index, 0), index + 1)
            return (across, along) if axis else (along, across)

        return int(self._scenery.is_edge(line(inside), line(beyond)))

    def _search(
        self, member: int, near: Array | None, spare: Blobs, frame: Array, mask: Array
    ) -> Array:
        """For a sprite that is no blob of its own: by its colours, in what is unexplained."""
        own, best = self._own, (np.full(2, np.nan), 0.0)
        size, area = own.sizes[member], own.areas[member]
        if near is None:  # then it must be part of a larger blob, and show well
            is_home = outside(spare.centres, own.homes[[member]])[0] <= self._range[member]
            boxes, least = spare.boxes[is_home & (spare.areas >= 1.3 * area)], 0.6 * area
        else:
            margin = self._reach[member] + size / 2
            boxes, least = np.rint([[*(near - margin), *(near + margin)]]).astype(int), area / 8
        for box in boxes.clip(min=0):
            window = slice(box[0], box[2]), slice(box[1], box[3])
            if (shown := self._in_its_colours(member, window, frame, mask)).sum() >= least:
                middle = (box[:2] + box[2:]) / 2 if near is None else near
                place, pixels = _best_place(shown, box[:2], size, middle)
                best = (place, pixels) if pixels >= max(least, best[1]) else best
        return best[0]

    def _in_its_colours(
        self, member: int, window: tuple[slice, slice], frame: Array, mask: Array
    ) -> Array:
        shown = mask[window].copy()
        pixels = frame[window][shown][:, None]
        shown[shown] = (apart(pixels, self._own.palettes[member]) <= _SHADE).any(1)
        return shown

    def _window(self, member: int, place: Array) -> tuple[slice, slice]:
        size = self._own.sizes[member]
        (top, left), (bottom, right) = np.rint([place - size / 2, place + size / 2]).clip(min=0)
        return slice(int(top), int(bottom)), slice(int(left), int(right))

    def _erase(self, member: int, place: Array, frame: Array, mask: Array) -> None:
        window = self._window(member, place)
        mask[window] &= ~self._in_its_colours(member, window, frame, mask)

    def _is_behind(self, member: int, row: Array, covered: Array) -> bool:
        """Whether something else is drawn where it should be."""
        over = covered[self._window(member, row[:2] + row[2:4])]
        is_overdue = row[2:4].any() and row[4] <= -_LONGEST_HIDDEN
        return bool(over.size and over.mean() > 0.5 and not is_overdue)


def _best_place(shown: Array, corner: Array, size: Array, near: Array) -> tuple[Array, float]:
    """The centre of the box of this size that holds most of a mask, and how much that is.

    Of equal ones, it is the nearest to a place. The mask's top left pixel is at `corner`.
    """
    (height, width), (rows, columns) = size, shown.shape
    sums = np.zeros((rows + 2 * height - 1, columns + 2 * width - 1), np.int32)
    sums[height : height + rows, width : width + columns] = shown
    sums = sums.cumsum(0).cumsum(1)
    held = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width]
    held += sums[:-height, :-width]
    centres = np.argwhere(held == held.max()) + corner + 1 - size / 2
    return centres[np.abs(centres - near).sum(1).argmin()], float(held.max())
