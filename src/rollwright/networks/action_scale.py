"""Unit actions, which networks pass between themselves.

A unit action is a flat vector. A Box's elements run from −1 to 1, and a choice is one-hot.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollwright.maths.layout import Layout, Leaf, flattened

UnitAction = Float[Array, "*batch actions"]


@dataclasses.dataclass(frozen=True)
class ActionScale:
    """Between unit actions, and actions that are nested and scaled like their space."""

    layout: Layout

    @property
    def size(self) -> int:
        """The length of a unit action."""
        return self.layout.continuous_size + sum(self.layout.options)

    def to_unit(self, action: Any) -> UnitAction:
        """From an action of the space, such as `batch.action`."""
        parts = []
        for leaf, array in self.layout.pairs(action):
            if leaf.discrete:
                parts.append(flattened(leaf, array))
                continue
            middle, half = _middle_and_half(leaf)
            unit = (array - middle) / np.where(half > 0, half, 1)
            parts.append(unit.reshape(*leaf.batch_shape(array), leaf.size))
        return jnp.concatenate(parts, -1)

    def from_unit(self, unit: UnitAction) -> Any:
        """Undo `to_unit`, for Box actions or one Discrete."""
        if self.layout.options:
            return unit.argmax(-1) + self.layout.leaves[0].low.astype(np.int32)
        arrays = []
        for leaf in self.layout.leaves:
            part, unit = unit[..., : leaf.size], unit[..., leaf.size :]
            middle, half = _middle_and_half(leaf)
            array = middle + half * part.reshape((*part.shape[:-1], *leaf.shape))
            arrays.append(
                jnp.clip(array, leaf.low.astype(np.float32), leaf.high.astype(np.float32))
            )
        return self.layout.join(arrays)


def _middle_and_half(leaf: Leaf) -> tuple[Any, Any]:
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    return np.float32((low + high) / 2), np.float32((high - low) / 2)
