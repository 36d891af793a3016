"""A leaf of a space as a flat vector."""

from typing import Any

import numpy as np

from rollwright.maths.layout import Leaf


def flattened(leaf: Leaf, array: Any) -> Any:
    """A Box as it is, and every discrete element one-hot. It takes NumPy's arrays and JAX's."""
    flat = array.reshape(*leaf.batch_shape(array), leaf.size)
    if not leaf.discrete:
        return flat
    owners = np.repeat(np.arange(leaf.size), leaf.options)
    values = np.concatenate([np.arange(n) for n in leaf.options]) + leaf.low.ravel()[owners]
    return (flat[..., owners] == values).astype(np.float32)
