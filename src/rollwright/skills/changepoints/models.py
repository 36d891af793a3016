"""The models of a segment. Each is a linear regression of the step vₜ = xₜ₊₁ − xₜ."""

from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array

MODELS = ("constant", "velocity", "position", "displacement")
"""vₜ = d; vₜ = A vₜ₋₁; xₜ₊₁ = A xₜ; and vₜ = A xₜ.

The last two are the same model in different terms. A tie goes to the one that is listed first.
"""


class Noise(NamedTuple):
    """What a model cannot explain of a step."""

    deviation: Array
    """For each dimension."""
    correlation: float
    """The share of its variance that is noise on the positions, which the next step undoes."""

    def covariance(self, steps: int) -> Array:
        """Of this many steps in a row, at a deviation of 1."""
        return np.eye(steps) - self.correlation / 2 * (np.eye(steps, k=1) + np.eye(steps, k=-1))

    def whitener(self, steps: int) -> Array:
        """The lower-triangular matrix that makes that many steps' errors independent."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance(steps)))


def regressors(track: Array, model: str) -> Array:
    """What each step is predicted from."""
    steps = np.diff(track, axis=0)
    if model == "constant":
        return np.ones((len(steps), 1))
    return np.concatenate([steps[:1], steps[:-1]]) if model == "velocity" else track[:-1]


def parameter_count(model: str, dimensions: int) -> int:
    return dimensions if model == "constant" else dimensions**2


def fitted(model: str, inputs: Array, steps: Array) -> Array:
    """d, or A, by least squares."""
    solution = np.linalg.lstsq(inputs, steps, rcond=None)[0].T
    if model == "constant":
        return solution[:, 0]
    return solution + np.eye(len(solution)) if model == "position" else solution
