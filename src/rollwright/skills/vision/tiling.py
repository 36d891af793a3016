"""From the few tiles that were seen to vanish, to all those like them in the background."""

import numpy as np
from scipy import ndimage

from rollwright.envs.values import Array
from rollwright.skills.vision.scenery import CONTRAST, TOUCHING, Tiles, apart

_MOST_TILES = 1024


def tiles_of(background: Array, holes: Array, floor: Array) -> list[Tiles]:
    """Those that stand alone, by their size; and those of a wall, whose holes show its grid."""
    is_floor = apart(background, floor) <= CONTRAST
    labels, _ = ndimage.label(~is_floor, TOUCHING)
    sides = [(r.start, c.start, r.stop, c.stop) for r, c in ndimage.find_objects(labels)]
    boxes = np.reshape(sides, (-1, 4))
    is_alone, sizes = (holes[:, None] == boxes).all(2).any(1), boxes[:, 2:] - boxes[:, :2]
    groups = [
        (boxes[(sizes == size).all(1), :2], size)
        for size in np.unique(holes[is_alone, 2:] - holes[is_alone, :2], axis=0)
    ]
    if len(edges := holes[~is_alone].reshape(-1, 2)):
        size = np.gcd.reduce(edges - edges[0])
        groups += [(_wall(background, edges[::2], size, is_floor), size)] if size.min() > 1 else []
    return [
        Tiles(corners, size, floor) for corners, size in groups if 0 < len(corners) <= _MOST_TILES
    ]


def _wall(background: Array, corners: Array, size: Array, is_floor: Array) -> Array:
    """A patch of one colour is made of tiles if their grid covers it exactly."""
    origin = corners[0] % size
    counts = (is_floor.shape - origin) // size
    window = tuple(map(slice, origin, origin + counts * size))
    is_tiled = np.zeros(counts, bool)

    def by_cell(pixels: Array) -> Array:
        return pixels[window].reshape(counts[0], size[0], counts[1], size[1]).sum((1, 3))

    is_seen = by_cell(is_floor) > 0
    for cell in np.argwhere(~is_seen):
        if is_seen[tuple(cell)]:
            continue
        corner = tuple(origin + cell * size)
        labels, _ = ndimage.label(apart(background, background[corner]) <= CONTRAST)
        patch = labels == labels[corner]
        cells = by_cell(patch) == size.prod()
        is_seen |= cells
        is_tiled |= cells & (cells.sum() * size.prod() == patch.sum())
    walls, _ = ndimage.label(is_tiled)
    known = ((corners - origin) // size).clip(0, counts - 1)
    return origin + np.argwhere(is_tiled & np.isin(walls, walls[tuple(known.T)])) * size
