"""From the rows that a collector gives, one step at a time, to a rollout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwright.transition import Transition


def stacked(items: Sequence[Any]) -> Any:
    """Rows of NumPy arrays as one rollout."""
    # Column by column: jax.tree would walk every row, at a tenth of the cost of collecting it.
    first = items[0]
    if isinstance(first, dict):
        return {name: stacked([item[name] for item in items]) for name in first}
    if isinstance(first, tuple):
        columns = map(stacked, zip(*items, strict=True))
        return Transition._make(columns) if isinstance(first, Transition) else tuple(columns)
    return np.array(items)
