"""Noticing that an update was not finite, and saying so."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Array, Bool

from rollwright.errors import DivergenceError
from rollwright.maths.trees import all_finite

_WATCHED = ("loss", "gradient_norm", "errors")  # other metrics may be NaN for good reason


def are_finite(metrics: Mapping[str, Array]) -> Bool[Array, ""]:
    """Whether an update's losses, gradients and errors are finite."""
    return all_finite([value for name, value in metrics.items() if name.endswith(_WATCHED)])


def divergence(scalars: dict[str, float], step: int) -> DivergenceError:
    """The error for an update that was not sound."""
    losses = [
        f"{name} is {'NaN' if np.isnan(value) else 'infinite'}"
        for name, value in scalars.items()
        if name.endswith(_WATCHED) and not np.isfinite(value)
    ]
    return DivergenceError(
        f"{', '.join(losses) or 'a parameter or statistic is not finite'} in the update at step "
        f"{step:,}. It was discarded, and the agent keeps its last good parameters. Check any "
        "custom loss or reward, or try a lower learning_rate or normalize=True."
    )
