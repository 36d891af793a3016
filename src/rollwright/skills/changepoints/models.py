"""The models of a segment. Each is a linear regression of the step vₜ = xₜ₊₁ − xₜ."""

from collections.abc import Sequence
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


_CORRELATIONS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.97, 0.99, 1.0)
_PIECE = 64  # steps whose covariance is taken whole


def _least_deviation(track: Array) -> Array:
    """For a track with no noise: a hundredth of a typical step of each dimension."""
    sizes = [np.median(np.abs(each[each != 0])) if each.any() else 1.0 for each in np.diff(track.T)]
    return np.maximum(0.01 * np.array(sizes), 1e-12 * np.abs(track).max(0))


def rough_noise(track: Array) -> Noise:
    """From the median change between steps, which the few changepoints hardly move."""
    changes = np.abs(np.diff(track, 2, axis=0)) if len(track) > 2 else 0 * track
    return Noise(
        np.maximum(np.median(changes, 0) / 0.6745 / np.sqrt(2), _least_deviation(track)), 0.0
    )


def refined_noise(
    track: Array, segments: Sequence[tuple[int, str]], correlation: float | None
) -> Noise:
    """The noise that makes a segmentation's residuals likeliest, unless they are too few."""
    steps, pieces = np.diff(track, axis=0), []
    inputs = {model: regressors(track, model) for _, model in segments}
    for (start, model), (stop, _) in zip(segments, [*segments[1:], (len(steps), "")], strict=True):
        # The steps at each end may belong to the neighbour.
        for first in range(start + 1, stop - 1, _PIECE):
            rows = slice(first, min(first + _PIECE, stop - 1))
            if rows.stop - first > inputs[model].shape[1]:
                pieces.append((inputs[model][rows], steps[rows]))
    if sum(len(x) - x.shape[1] for x, _ in pieces) < 8:
        return rough_noise(track)._replace(correlation=correlation or 0.0)
    candidates = _CORRELATIONS if correlation is None else [correlation]
    floor = _least_deviation(track)
    return max((_profile(pieces, each, floor) for each in candidates), key=lambda fit: fit[0])[1]


def _profile(
    pieces: Sequence[tuple[Array, Array]], correlation: float, floor: Array
) -> tuple[float, Noise]:
    """The restricted log-likelihood at the best deviations, which allows for what was fitted."""
    whitener = Noise(floor, correlation).whitener(_PIECE)
    squares, freedom, log_volume = np.zeros_like(floor), 0, 0.0
    for inputs, steps in pieces:
        whiten = whitener[: len(steps), : len(steps)]
        inputs_, steps_ = whiten @ inputs, whiten @ steps
        solution, _, rank, singular = np.linalg.lstsq(inputs_, steps_, rcond=1e-9)
        squares += ((steps_ - inputs_ @ solution) ** 2).sum(0)
        freedom += len(steps) - rank
        log_volume += np.log(singular[:rank]).sum() - np.log(whiten.diagonal()).sum()
    deviation = np.sqrt(squares / freedom)
    noisy = deviation > floor / 100
    likelihood = -freedom * np.log(deviation[noisy]).sum() - noisy.sum() * log_volume
    return likelihood, Noise(np.maximum(deviation, floor), correlation)
