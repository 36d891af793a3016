"""Estimates from a few runs, with stratified bootstrap intervals (Agarwal et al. 2021).

A stratum is one environment's scores. Each is resampled by itself, and counts as much as any other.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollwright.settings.schedules import Floats

FEWEST_RUNS = 3
"""With fewer, resampling says next to nothing, and there is no interval."""
_RESAMPLES, _CURVE_RESAMPLES = 10_000, 1000
_PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """A value, with its 95% percentile interval or NaN."""

    value: float
    low: float = np.nan
    high: float = np.nan


def interquartile_mean(scores: Floats, weights: Floats | None = None) -> Floats:
    """The mean along the last axis without its highest and lowest quarter, rounded down."""
    count = scores.shape[-1]
    cut = count // 4
    if weights is None:
        return np.sort(scores)[..., cut : count - cut].mean(-1)
    order = np.argsort(scores)
    edges = np.clip(np.cumsum((weights * count / weights.sum())[order], -1), cut, count - cut)
    shares = np.diff(edges, prepend=cut) / (count - 2 * cut)
    return (shares * np.take_along_axis(scores, order, -1)).sum(-1)


def estimate_mean(strata: Sequence[Floats]) -> Estimate:
    """The interquartile mean of all the scores."""
    sizes, random = list(map(len, strata)), np.random.default_rng(0)
    weights = None if len(set(sizes)) == 1 else np.repeat(1 / np.array(sizes), sizes)
    value = float(interquartile_mean(np.concatenate(strata), weights))
    if min(sizes) < FEWEST_RUNS:
        return Estimate(value)
    drawn = [random.choice(np.sort(scores), (_RESAMPLES, len(scores))) for scores in strata]
    means = interquartile_mean(np.concatenate(drawn, 1), weights)
    return Estimate(value, *np.percentile(means, _PERCENTILES).tolist())


def estimate_curve(values: Floats) -> tuple[Floats, Floats | None]:
    """From a row of runs at each point: the interquartile means, and rows of lows and highs."""
    count = values.shape[1]
    if count < FEWEST_RUNS:
        return interquartile_mean(values), None
    # Ranks that are drawn and trimmed once serve every point, as weights on its sorted values.
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(_CURVE_RESAMPLES, count)))
    kept = ranks[:, count // 4 : count - count // 4]
    weights = np.zeros(ranks.shape)
    np.add.at(weights, (np.arange(len(kept))[:, None], kept), 1 / kept.shape[1])
    return interquartile_mean(values), np.percentile(np.sort(values) @ weights.T, _PERCENTILES, 1)


def estimate_improvement(strata: Sequence[tuple[Floats, Floats]]) -> Estimate:
    """The chance that a run of the first scores above one of the second. A tie counts half."""
    values, resampled = [], []
    for index, (first, second) in enumerate(strata):
        wins = (np.sign(np.sort(first)[:, None] - np.sort(second)) + 1) / 2
        ours, theirs = _shares(len(first), 2 * index), _shares(len(second), 2 * index + 1)
        values.append(wins.mean())
        resampled.append((ours @ wins * theirs).sum(1))
    value, fewest = float(np.mean(values)), min(len(side) for pair in strata for side in pair)
    low, high = np.percentile(np.mean(resampled, 0), _PERCENTILES).tolist()
    # If no scores overlap, every resample agrees: that is the method's limit, and not certainty.
    return (
        Estimate(value) if fewest < FEWEST_RUNS or high - low < 1e-9 else Estimate(value, low, high)
    )


@functools.lru_cache(maxsize=128)
def _shares(count: int, seed: int) -> Floats:
    """How much of each resample each run makes up. Every pair of variants uses the same draws."""
    return np.random.default_rng(seed).multinomial(count, [1 / count] * count, _RESAMPLES) / count
