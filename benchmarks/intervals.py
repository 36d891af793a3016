"""How often a report's 95% intervals hold the true value, on normal and on skewed scores.

The true IQM is the mean of the scores' distribution without the share at each end that the report
leaves out at that number of runs. Skewed scores are log-normal, with σ = 1.
"""

import argparse

import numpy as np
from jobs import table
from scipy import stats

from rollwright.experiments.reports import statistics

SHAPES = {"normal": lambda scores: scores, "skewed": np.exp}
QUANTILES = stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000)
UNLIKE = [(0, 1), (1, 0.3), (2, 3)]  # the mean and the scale of each environment, once normalised
RIVALS = [(0, 1), (1, 1), (2.5, 1), (0, 4), (3, 4)]  # the same, against a standard normal


def share_held(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


def true_iqm(populations, count):
    total = count * len(populations)
    return stats.trim_mean(np.ravel(populations), (total // 4) / total)


def of_scores(shape, envs, count, tries, random):
    means, scales = np.transpose(envs)[..., None]
    samples = means + scales * shape(random.normal(size=(tries, len(envs), count)))
    estimates = map(statistics.estimate_mean, map(list, samples))
    return share_held(estimates, true_iqm(means + scales * shape(QUANTILES), count))


def of_own_ranges(shape, count, tries, random):
    """Without --ranges: the worst and best run of two variants scale each of three environments."""
    shares, population = [], shape(QUANTILES[25::50])
    for both in shape(random.normal(size=(tries, 3, 2 * count))):
        worst, span = both.min(1, keepdims=True), np.ptp(both, 1, keepdims=True)
        estimate = statistics.estimate_mean(list((both[:, :count] - worst) / span))
        shares.append(share_held([estimate], true_iqm((population - worst) / span, count)))
    return np.mean(shares)


def of_band(shape, count, tries, random):
    middle, band = statistics.estimate_curve(shape(random.normal(size=(tries, count))))
    return share_held(zip(middle, *band, strict=True), true_iqm([shape(QUANTILES)], count))


def of_improvement(shape, count, tries, random):
    """The lowest over the rivals."""
    shares, others = [], shape(QUANTILES)
    for mean, scale in RIVALS:
        truth = np.searchsorted(others, mean + scale * others).mean() / len(others)
        pairs = shape(random.normal(size=(tries, 2, count)))
        found = (statistics.estimate_improvement([(mean + scale * a, b)]) for a, b in pairs)
        shares.append(share_held(found, truth))
    return min(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=1000)
    parser.add_argument("--runs", type=int, nargs="+", default=[3, 4, 5, 6, 7, 8, 10, 12, 20])
    options = parser.parse_args()
    for name, shape in SHAPES.items():
        rows = []
        for count in options.runs:
            trial = count, options.tries, np.random.default_rng(count)
            shares = [of_scores(shape, [(0, 1)], *trial), of_band(shape, *trial)]
            shares += [of_own_ranges(shape, *trial), of_scores(shape, UNLIKE, *trial)]
            shares += [of_improvement(shape, *trial)]
            rows.append([count, *(f"{share:.1%}" for share in shares)])
        table(f"Runs, {name} | IQM | Band | Overall | Overall, given ranges | Improvement", rows)


if __name__ == "__main__":
    main()
