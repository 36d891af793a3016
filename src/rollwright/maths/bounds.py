"""When the bounds of a Box are real ones."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

WIDEST = 1e30
"""Many environments write the largest float32 for infinity. Any range beyond this means that."""


def is_bounded(low: ArrayLike, high: ArrayLike) -> NDArray[np.bool_]:
    """For each element, whether its range is finite."""
    return np.asarray(high, np.float64) / 2 - np.asarray(low, np.float64) / 2 < WIDEST / 2
