"""What a film shows: its background, the kinds of sprite that move over it, and its tiles."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rollwright.envs.values import Array
from rollwright.skills.vision.scenery import CONTRAST, NEVER, TOUCHING, Scenery, Tiles, apart
from rollwright.skills.vision.screen import Film
from rollwright.skills.vision.sightings import Sightings
from rollwright.skills.vision.sprites import Kinds, growth, is_like, outside
from rollwright.skills.vision.tiling import tiles_of

_SAMPLE_BYTES, _SAMPLE_FRAMES = 2**25, 200
_LEAST_SIGHTINGS, _LEAST_MOVES = 20, 15
_MOST_KINDS, _MOST_MEMBERS, _MOST_TWINS = 20, 128, 4
_MOST_GROUPS, _PALETTE = 6, 6
_LEAST_HOLE = 5  # frames


class _Sorted(NamedTuple):
    movers: list[Sightings]
    others: list[Sightings]

    @property
    def arena(self) -> Array:
        """The box that the movers can touch."""
        margins = [np.outer([-1, 1], e.size / 2 + e.size.min()).ravel() for e in self.movers]
        boxes = np.array([each.home for each in self.movers]) + margins
        return np.r_[boxes[:, :2].min(0), boxes[:, 2:].max(0)]

    def is_in_arena(self, look: Sightings) -> Array:
        return outside(look.blobs.centres, self.arena[None])[0] <= look.size.max() / 2


def find(film: Film) -> tuple[Scenery, Kinds | None]:
    """None if nothing moves."""
    count = min(len(film), _SAMPLE_FRAMES, max(_SAMPLE_BYTES // film[0].size, 15))
    sample = np.stack([film[i] for i in np.random.default_rng(0).permutation(len(film))[:count]])
    scenery = _scenery_of(sample, _median(sample))
    if not (seen := _sorted(film, scenery)).movers:
        return scenery, None
    if ((background := _without_ghosts(sample, scenery, seen.movers)) != scenery.background).any():
        scenery = _scenery_of(sample, background)
        seen = _sorted(film, scenery)
    if tiles := _tiles(scenery, seen):
        scenery = Scenery(background, scenery.thresholds, tiles)
        seen = _sorted(film, scenery)
    if not seen.movers:
        return scenery, None
    sprites = [twin for each in seen.movers for twin in _twins(each)]
    for look in seen.others:
        if _is_placed(look, seen) and not _is_another_view(look, sprites):
            sprites.append(look)
    rows = [_kind(each, film, scenery) for each in sprites[:_MOST_KINDS]]
    rows.sort(key=lambda kind: (-kind.areas, *kind.homes))
    thresholds = np.where(_displays(seen, scenery), NEVER, scenery.thresholds).astype(np.uint8)
    kinds = Kinds._make(map(np.array, zip(*rows, strict=True)))
    return Scenery(background, thresholds, tiles), kinds


# The background


def _median(sample: Array) -> Array:
    return np.partition(sample, len(sample) // 2, 0)[len(sample) // 2]


def _differences(sample: Array, background: Array) -> Array:
    return (np.maximum(sample, background) - np.minimum(sample, background)).max(3)


def _scenery_of(sample: Array, background: Array) -> Scenery:
    """Each pixel's threshold is above its own noise, which a sprite's visits do not raise."""
    noise = np.quantile(_differences(sample, background), 0.15, axis=0, method="lower")
    noise = ndimage.uniform_filter(noise.astype(np.float32), 3)
    gain = 8 if background.shape[2] > 1 else 25  # from that quantile to five deviations
    return Scenery(background, (gain * noise).clip(CONTRAST, NEVER).astype(np.uint8), [])


def _without_ghosts(sample: Array, scenery: Scenery, movers: list[Sightings]) -> Array:
    """A sprite that mostly rests at one place is in the median. Put back what is behind it."""
    background = scenery.background.copy()
    is_other = _differences(sample, background) > scenery.thresholds
    for each in movers:
        is_alike = apart(background, np.median(each.blobs.colours, 0)) <= 2 * CONTRAST
        labels, _ = ndimage.label(is_alike & (is_other.mean(0) > 0.02), TOUCHING)
        for label in range(1, labels.max() + 1):
            pixels = np.argwhere(labels == label)
            is_small = growth(np.ptp(pixels, axis=0)[None] + 1, each.size[None]).max() <= 0.2
            for row, column in pixels if is_small and each.passes(pixels.mean(0)) else ():
                background[row, column] = _median(sample[is_other[:, row, column], row, column])
    return background


# Sprites


def _sorted(film: Film, scenery: Scenery) -> _Sorted:
    seen = _Sorted([], [])
    for look in Sightings.of(film, scenery).looks():
        is_free = ~_is_fixture(look)
        if not (is_free.any() and _moves(free := look.only(is_free))):
            seen.others.append(look)
            continue
        is_free[is_free] = free.passes(free.blobs.centres)  # as a digit of its looks does not
        if not _is_another_view(free := look.only(is_free), seen.movers):
            seen.movers.append(free)
        if not is_free.all():
            seen.others.append(look.only(~is_free))
    return seen


def _is_fixture(look: Sightings) -> Array:
    """For each: whether it is at a place that several episodes use, and that nothing moves from."""
    episodes = np.unique(np.c_[look.places, look.episodes[look.times]], axis=0)[:, 0]
    is_fixed = np.bincount(episodes) >= max(look.episodes[-1] / 3, 2)
    is_fixed[look.places[look.links[(look.steps > 0) & (look.steps <= look.speed)]]] = False
    return is_fixed[look.places]


def _moves(look: Sightings) -> bool:
    if len(look) < _LEAST_SIGHTINGS:
        return False
    moves = (look.is_travelling[look.links[:, 0]] & (look.steps > 0)).sum()
    return bool(moves >= max(_LEAST_MOVES, len(look) / 30)) and look.is_continuous


def _is_another_view(look: Sightings, sprites: list[Sightings]) -> bool:
    """Whether its tracks begin where those of a known sprite break off, or the reverse."""
    explained = np.zeros(look.tracks.max() + 1, bool)
    firsts = np.unique(look.tracks, return_index=True)[1]
    lasts = len(look) - 1 - np.unique(look.tracks[::-1], return_index=True)[1]
    for known in sprites:
        reach = known.speed * 1.5 + (known.size.max() + look.size.max()) / 2
        counts = np.bincount(known.times, minlength=len(look.episodes) + 1)
        for ends, step in ((firsts, -1), (lasts, 1)):
            times, places = look.times[ends], look.blobs.centres[ends]
            was_near = known.nearest(times + step, places)[0] <= reach
            explained |= was_near & (counts[times] < counts[times + step])
    return bool(explained[look.tracks].mean() > 0.5)


def _twins(look: Sightings) -> list[Sightings]:
    """A few like sprites that each keep to a territory, as two paddles do, are kinds apart."""
    if not 1 < look.at_once <= _MOST_TWINS:
        return [look]
    for axis in (0, 1):
        values = np.unique(look.blobs.centres[:, axis])
        borders = values[1:][np.diff(values) > look.size[axis] + look.speed]
        owners = borders.searchsorted(look.blobs.centres[:, axis], "right")
        parts = [look.only(owners == owner) for owner in range(len(borders) + 1)]
        parts = [each for each in parts if len(each) >= _LEAST_SIGHTINGS]
        if len(parts) == look.at_once and all(each.at_once == 1 for each in parts):
            return parts
    return [look]


def _is_placed(look: Sightings, seen: _Sorted) -> bool:
    """Whether it stands still, like a target, but is not always at the same few places."""
    is_usual = len(np.unique(look.times)) >= len(look.episodes) / 4
    is_scattered = look.places.max() >= 3 and look.is_far(look.home[2:] - look.home[:2])
    if not (is_usual and is_scattered and seen.is_in_arena(look).mean() > 0.9):
        return False
    return look.is_continuous and _is_fixture(look).mean() < 0.5


def _kind(look: Sightings, film: Film, scenery: Scenery) -> Kinds:
    whole = look.only((look.blobs.sizes == look.size).all(1))
    pixels = []
    for index in np.linspace(0, len(whole) - 1, 20).astype(int):
        frame, (top, left, bottom, right) = film[int(whole.times[index])], whole.blobs.boxes[index]
        window = slice(top, bottom), slice(left, right)
        pixels.append(frame[window][scenery.separate(frame)[0][window]])
    left_over, palette = np.concatenate(pixels), list[Array]()
    least = len(left_over) / 20
    while len(left_over) > least and len(palette) < _PALETTE:
        colours, counts = np.unique(left_over // 8, return_counts=True, axis=0)
        palette.append(8.0 * colours[counts.argmax()] + 4)
        left_over = left_over[apart(left_over, palette[-1]) > CONTRAST]
    gaps = np.diff(look.times[look.links], axis=1) - 1
    at_once = look.at_once
    return Kinds(
        look.size,
        np.median(whole.blobs.areas, 0),
        np.median(whole.blobs.colours, 0),
        np.median(whole.blobs.masses, 0),
        np.resize(palette, (_PALETTE, len(palette[0]))),
        look.home,
        np.array(look.speed),
        np.array(gaps.max() if len(gaps) and (gaps > 0).mean() > 0.15 else 0),
        np.array(min(at_once + at_once // 4, _MOST_MEMBERS)),
    )


# Tiles and displays


def _tiles(scenery: Scenery, seen: _Sorted) -> list[Tiles]:
    """From holes: still blobs within the movers' reach, which show the colour from beside them."""
    boxes, colours = np.zeros((0, 4), int), np.zeros((0, scenery.background.shape[2]))
    for look in seen.others:
        blobs = look.blobs.only(seen.is_in_arena(look))
        _, firsts, counts = np.unique(blobs.boxes, return_index=True, return_counts=True, axis=0)
        still = blobs.only(firsts[counts >= _LEAST_HOLE])
        boxes, colours = np.r_[boxes, still.boxes], np.r_[colours, still.colours]
    is_hole = np.zeros(len(boxes), bool)
    for index, (top, left, bottom, right) in enumerate(boxes):
        around = scenery.background[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
        is_hole[index] = (apart(around, colours[index]) <= CONTRAST / 2).any()
    groups: list[Tiles] = []
    while is_hole.any():
        is_alike = is_hole & (apart(colours, colours[is_hole.argmax()]) <= CONTRAST)
        groups += tiles_of(scenery.background, boxes[is_alike], np.median(colours[is_alike], 0))
        is_hole &= ~is_alike
    return groups[:_MOST_GROUPS]


def _displays(seen: _Sorted, scenery: Scenery) -> Array:
    """The pixels to ignore, lest a digit or a spare life be taken for a sprite.

    They are the bands well beside the arena in which something changes, and any fixture that looks
    like a mover.
    """
    is_ignored, arena = np.zeros_like(scenery.thresholds, bool), seen.arena
    colours = np.array([np.median(each.blobs.colours, 0) for each in seen.movers])
    masses = np.array([np.median(each.blobs.masses, 0) for each in seen.movers])
    sizes = np.array([each.size for each in seen.movers])
    for look in seen.others:
        blobs = look.blobs.only(np.unique(look.places, return_index=True)[1])
        is_double = is_like(blobs, colours, masses) & (growth(blobs.sizes, sizes) == 0).all(2)
        is_double &= _is_fixture(look).all()
        for (top, left, bottom, right), is_alike in zip(blobs.boxes, is_double.any(0), strict=True):
            if bottom < arena[0] or top > arena[2]:
                is_ignored[top:bottom] = True
            elif right < arena[1] or left > arena[3]:
                is_ignored[:, left:right] = True
            elif is_alike:
                is_ignored[top:bottom, left:right] = True
    for tiles in scenery.tiles:
        np.put(is_ignored, tiles.pixels(is_ignored.shape[-1]), False)
    return is_ignored
