"""Risk measures of returns."""

from typing import Any


def cvar(values: Any, probs: Any, alpha: Any) -> Any:
    """The mean of the worst `alpha` of a distribution (Rockafellar and Uryasev 2000).

    `values` rise along the last axis. The one at the boundary counts with the part of its mass
    that fits. The arrays are NumPy's or JAX's.
    """
    assert values.shape[-1] == probs.shape[-1]
    below = probs.cumsum(-1)
    shares = below.clip(max=alpha) - (below - probs).clip(max=alpha)
    return (values * shares).sum(-1) / alpha
