"""Estimates from a few runs, with stratified bootstrap intervals (Agarwal et al. 2021).

A stratum is one environment's scores. Each is resampled by itself, and counts as much as any other.
The percentiles of so few runs are too close together, so they are moved apart until they are as
wide as Student's t interval would be for a mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from rollwright.settings.schedules import Floats

FEWEST_RUNS = 3
"""With fewer, resampling says next to nothing, and there is no interval."""
_RESAMPLES, _CURVE_RESAMPLES = 10_000, 1000
_PERCENTILES = (2.5, 97.5)
_NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    """A value, with its 95% interval or NaN."""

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
    band = _widened(value, np.percentile(means, _PERCENTILES), min(sizes))
    return Estimate(value, *band.tolist())


def _widened(middle: float | Floats, band: Floats, count: int) -> Floats:
    """Resamples of n runs have (n - 1) / n of the true variance, and take it to be known.

    More strata add no degrees of freedom here, since one of them may hold all the middle scores.
    """
    factor = np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.975) / _NORMAL_QUANTILE
    return middle + factor * (band - middle)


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
    middle = interquartile_mean(values)
    band = np.percentile(np.sort(values) @ weights.T, _PERCENTILES, 1)
    return middle, _widened(middle, band, count)


def estimate_improvement(strata: Sequence[tuple[Floats, Floats]]) -> Estimate:
    """The chance that a run of the first scores above one of the second. A tie counts half.

    It varies no more than the share of wins in as many pairings as the smaller side has runs
    (Birnbaum and Klose 1957), so it gets Agresti and Coull's interval for such a share.
    """
    chances = [(np.sign(first[:, None] - second) + 1).mean() / 2 for first, second in strata]
    value, sizes = float(np.mean(chances)), np.array([min(map(len, pair)) for pair in strata])
    if sizes.min() < FEWEST_RUNS:
        return Estimate(value)
    pairings, added = len(sizes) ** 2 / (1 / sizes).sum(), _NORMAL_QUANTILE**2
    centre = (value * pairings + added / 2) / (pairings + added)
    reach = _NORMAL_QUANTILE * np.sqrt(centre * (1 - centre) / (pairings + added))
    return Estimate(value, *np.clip([centre - reach, centre + reach], 0, 1).tolist())
