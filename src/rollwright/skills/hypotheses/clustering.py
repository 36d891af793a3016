"""Grouping a transform's values, without being told how many groups there are."""

import warnings

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra

_COMPONENTS, _MOST_POINTS = 10, 1000
_ALIKE = 0.15  # of a unit: centres that are this close are one


def clusters(points: Array, noise: Array) -> Array:
    """Each point's label, by a variational Dirichlet-process mixture. Points are in usual steps."""
    sample = points[:: 1 + len(points) // _MOST_POINTS]
    components = min(len(np.unique(sample, axis=0)), _COMPONENTS)
    if components < 2:
        return np.zeros(len(points), int)
    mixture = import_extra("sklearn.mixture", "Skill discovery", "skills").BayesianGaussianMixture(
        n_components=components,
        covariance_type="diag",
        weight_concentration_prior=100,
        mean_prior=np.zeros(points.shape[1]),
        mean_precision_prior=1e-4,  # at 1, a small cluster far from zero swallows its neighbours
        covariance_prior=noise**2 + 1e-10,
        random_state=0,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="sklearn")  # overlapping components are merged
        return _merged(points, mixture.fit(sample).predict(points))


def _merged(points: Array, labels: Array) -> Array:
    """The mixture may cover one blob with several components. Each joins a larger one near it."""
    found, sizes = np.unique(labels, return_counts=True)
    merged, kept = np.zeros_like(labels), list[tuple[Array, Array]]()
    for label in found[np.argsort(-sizes, kind="stable")]:
        centre, spread = centre_and_spread(points[labels == label])
        is_near = [(np.abs(centre - c) <= _ALIKE + 2 * (spread + s)).all() for c, s in kept]
        merged[labels == label] = is_near.index(True) if any(is_near) else len(kept)
        if not any(is_near):
            kept.append((centre, spread))
    return merged


def centre_and_spread(points: Array) -> tuple[Array, Array]:
    """A mean and a standard deviation that a few strays do not move."""
    centre = np.median(points, 0)
    return centre, np.median(np.abs(points - centre), 0) / 0.6745
