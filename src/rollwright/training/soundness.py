"""Noticing that an update was not finite, and saying so."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from rollwright.errors import DivergenceError

_WATCHED = ("loss", "gradient_norm", "errors")  # other metrics may be NaN for good reason


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Whether no array of a pytree holds NaN or infinity."""
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()


def is_sound(metrics: Mapping[str, Array]) -> Bool[Array, ""]:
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
