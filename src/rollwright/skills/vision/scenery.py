"""What stays in place: the background, and the tiles that can vanish from it, such as bricks."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rollwright.envs.values import Array

TOUCHING = np.ones((3, 3), bool)
CONTRAST = 16
"""The least difference in a channel that tells two colours apart."""
NEVER = 255
"""As a threshold, it marks a pixel that is ignored."""


def apart(colours: Array, others: Array) -> Array:
    """The greatest difference in any channel."""
    return np.abs(np.asarray(colours, np.float32) - others).max(-1)


class Tiles(NamedTuple):
    """A group of like objects, each at a place of its own."""

    corners: Array
    size: Array
    floor: Array
    """The colour that shows where one is gone."""

    def pixels(self, width: int) -> Array:
        """A row for each tile, of indices into a flattened frame."""
        rows, columns = np.indices(self.size.tolist()).reshape(2, 1, -1) + self.corners.T[..., None]
        return rows * width + columns


class Blobs(NamedTuple):
    """A row for each connected patch of the foreground."""

    boxes: Array
    """Top, left, bottom and right; the last two are just outside it."""
    areas: Array
    colours: Array
    """Means."""
    masses: Array
    """Summed differences from the background, which blurring does not change."""

    @property
    def sizes(self) -> Array:
        return self.boxes[:, 2:] - self.boxes[:, :2]

    @property
    def centres(self) -> Array:
        return (self.boxes[:, 2:] + self.boxes[:, :2]) / 2

    def only(self, chosen: Array) -> "Blobs":
        return Blobs._make(column[chosen] for column in self)


class Scenery:
    """A pixel is in the foreground if a channel is further from the background than a threshold."""

    def __init__(self, background: Array, thresholds: Array, tiles: list[Tiles]) -> None:
        self.background, self.thresholds, self.tiles = background, thresholds, tiles
        wide, margin = background.astype(int), thresholds[..., None].astype(int)
        self._low = (wide - margin).clip(0, 255).astype(np.uint8)
        self._span = (wide + margin).clip(0, 255).astype(np.uint8) - self._low
        self._pixels = [each.pixels(background.shape[1]) for each in tiles]
        self._bare = background.copy()
        flat = self._bare.reshape(-1, background.shape[2])
        self._solid = [
            apart(flat[pixels], each.floor) > CONTRAST
            for each, pixels in zip(tiles, self._pixels, strict=True)
        ]
        for each, pixels in zip(tiles, self._pixels, strict=True):
            flat[pixels] = each.floor

    def separate(self, frame: Array) -> tuple[Array, list[Array]]:
        """The foreground; and for each tile, how far more of it shows than of the floor beneath."""
        beyond = frame - self._low > self._span  # a byte that is too low wraps round
        mask = beyond[..., 0].copy()
        for channel in range(1, frame.shape[2]):
            mask |= beyond[..., channel]
        flat, colours, leads = mask.reshape(-1), frame.reshape(mask.size, -1), []
        for each, pixels, solid in zip(self.tiles, self._pixels, self._solid, strict=True):
            changed = flat[pixels]
            lead, touched = (solid & ~changed).sum(1), np.flatnonzero(changed.any(1))
            if len(touched):
                own = pixels[touched]
                is_bare = apart(colours[own], each.floor) <= self.thresholds.reshape(-1)[own]
                lead[touched] -= (is_bare & solid[touched]).sum(1)
                flat[own] = ~is_bare & (changed[touched] | (lead[touched, None] < 0))
            leads.append(lead)
        return mask, leads

    def blobs(self, frame: Array, mask: Array) -> Blobs:
        # Labelling takes time for every pixel, so each run of empty rows becomes a single one.
        is_used = np.asarray(mask.any(1))
        kept = np.flatnonzero(is_used | np.append(False, is_used[:-1]))
        labels, count = ndimage.label(mask[kept], TOUCHING) if len(kept) else (mask[kept], 0)
        rows, columns = labels.nonzero()
        order = labels[rows, columns].argsort(kind="stable")
        rows, columns = rows[order], columns[order]
        firsts = labels[rows, columns].searchsorted(np.arange(1, count + 2))
        areas, firsts, places = np.diff(firsts), firsts[:-1], np.stack([kept[rows], columns], 1)
        corners = np.minimum.reduceat(places, firsts), np.maximum.reduceat(places, firsts) + 1
        pixels = frame[places[:, 0], columns].astype(np.float32)
        contrasts = pixels - self._bare[places[:, 0], columns]
        colours = np.add.reduceat(pixels, firsts) / areas[:, None]
        return Blobs(np.hstack(corners), areas, colours, np.add.reduceat(contrasts, firsts))

    def is_edge(self, inside: tuple[slice, slice], outside: tuple[slice, slice]) -> bool:
        """Whether the background changes between two lines of pixels, or the frame ends there."""
        beyond = self._bare[outside]
        return not beyond.size or (apart(self._bare[inside], beyond) > CONTRAST).mean() > 0.5
