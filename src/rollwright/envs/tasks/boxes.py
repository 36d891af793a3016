"""Games of boxes on an 84×84 grid, observed as objects: each a row, a column and an attribute."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, Bool, Float

_SIDE, _ZOOM = 84, 4

Colour = tuple[int, int, int]


def object_space(*count: int) -> spaces.Box:
    """Of one object, or of a group of `count`."""
    return spaces.Box(0, _SIDE, (*count, 3))


def as_object(corner: Any, size: Any, attribute: ArrayLike = 1.0) -> Float[Array, "*group 3"]:
    """The centres of boxes with these top-left corners, and their attributes."""
    centre = jnp.asarray(corner + np.asarray(size) / 2, jnp.float32)
    flags = jnp.broadcast_to(jnp.asarray(attribute, jnp.float32), centre.shape[:-1])
    return jnp.concatenate([centre, flags[..., None]], -1)


def overlap(corner: Any, size: Any, other: Any, other_size: Any) -> Bool[Array, "*group"]:
    """Whether boxes share more than an edge."""
    return ((corner < other + np.asarray(other_size)) & (other < corner + np.asarray(size))).all(-1)


def picture(layers: Iterable[tuple[Any, Any, Colour]]) -> Any:
    """Paint `(corners, sizes, colour)` in turn."""
    pixels = np.full((_SIDE * _ZOOM, _SIDE * _ZOOM, 3), 24, np.uint8)
    for corners, sizes, colour in layers:
        starts = np.reshape(corners, (-1, 2))
        for box in np.rint(np.c_[starts, starts + sizes] * _ZOOM).astype(int):
            pixels[box[0] : box[2], box[1] : box[3]] = colour
    return pixels
