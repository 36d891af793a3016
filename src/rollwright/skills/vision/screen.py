"""From an image observation, however it is laid out, to its latest frame."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollwright.envs.values import Array
from rollwright.errors import SpaceError

_LEAST_SIDE, _MOST_SIDE = 5, 1024


def is_image(space: Any) -> bool:
    """Whether these are grey or colour frames, or stacks of them."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    return min(space.shape[axis] for axis in _picture_axes(space.shape)) >= _LEAST_SIDE


def _picture_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Rows and columns are the two neighbouring axes whose shorter one is longest."""
    first = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    return first, first + 1


class Screen(NamedTuple):
    """Any axes besides rows and columns are channels, of which the last few are the latest."""

    shape: list[int]
    """Of an observation."""
    channels: int
    gain: float
    """What takes its values to the range of a byte."""

    @classmethod
    def of(cls, observations: Array) -> "Screen":
        """From some that follow each other. A stack shows itself by how its channels move on."""
        shape = list(observations.shape[1:])
        if max(shape) > _MOST_SIDE:
            raise SpaceError(f"Frames may be {_MOST_SIDE} pixels a side, but these are {shape}.")
        is_fraction = observations.dtype.kind in "bf" and observations.max() <= 1
        whole = cls(shape, 0, 255.0 if is_fraction else 1.0)
        pairs = itertools.pairwise(map(whole.frame, observations[:200]))
        changes = [(old, new) for old, new in pairs if (old != new).any()]
        count = whole.frame(observations[0]).shape[2]

        def moves_on(step: int) -> bool:
            shifted = sum((old[..., step:] == new[..., :-step]).all() for old, new in changes)
            return bool(shifted > len(changes) / 2)

        return whole._replace(channels=next(filter(moves_on, range(1, count)), count))

    def frame(self, observation: Any) -> Array:
        """As bytes, with the shape (rows, columns, channels)."""
        pixels = np.moveaxis(np.asarray(observation), _picture_axes(self.shape), (0, 1))
        pixels = pixels.reshape(*pixels.shape[:2], -1)[..., -self.channels :]
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * self.gain).clip(0, 255)
        return np.ascontiguousarray(pixels, np.uint8)


class Film:
    """Frames of play, compressed, since a game's take a hundredth of the memory that way."""

    def __init__(self) -> None:
        self.screen: Screen | None = None
        self.starts: list[bool] = []
        self._frames: list[bytes] = []

    def extend(self, observations: Array, starts: Array) -> None:
        self.screen = self.screen or Screen.of(observations)
        self._shape = self.screen.frame(observations[0]).shape
        self._frames += [zlib.compress(self.screen.frame(each).data, 1) for each in observations]
        self.starts += starts.tolist()

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Array:
        return np.frombuffer(zlib.decompress(self._frames[index]), np.uint8).reshape(self._shape)

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))
