import itertools

import numpy as np
import pytest
from scipy import stats

from rollwright.experiments.reports import statistics

RANDOM = np.random.default_rng(5)
FIRST, SECOND = RANDOM.normal(0, 1, (2, 12)), RANDOM.normal(0.4, 2, (2, 9))


def scipy_interval(samples, statistic):
    """SciPy resamples each sample by itself, which is stratification."""
    options = {"method": "percentile", "n_resamples": 20_000, "vectorized": True, "rng": 1}
    return tuple(stats.bootstrap(samples, statistic, **options).confidence_interval)


@pytest.mark.parametrize("count", range(1, 13))
def test_the_interquartile_mean_is_scipys_trimmed_mean(count):
    scores = FIRST[:, :count]
    for weights in (None, np.full(count, 0.3)):
        found = statistics.interquartile_mean(scores, weights)
        assert found == pytest.approx(stats.trim_mean(scores, 0.25, axis=1))


def test_environments_count_equally_whatever_their_runs():
    # As if the two were each run three times: 0 0 0 | 1 2 3 4 5 6 | 9 9 9 without its ends.
    few, many = np.array([0.0, 9.0]), np.arange(1.0, 7.0)
    assert statistics.estimate_mean([few, many]).value == pytest.approx(3.5)
    # Pooled, the six would have all of the middle. Weighted, the two 9s take half of it.
    assert statistics.estimate_mean([np.array([9.0, 9.0]), many]).value == pytest.approx(7)


def test_intervals_are_stratified():
    strata = [FIRST[0], FIRST[1] + 100]

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis)

    estimate = statistics.estimate_mean(strata)
    assert estimate.value == pytest.approx(pooled(*strata, axis=0))
    reach = np.subtract(scipy_interval(strata, pooled), estimate.value)
    widened = estimate.value + reach * (12 / 11) ** 0.5 * stats.t.ppf(0.975, 11) / 1.96
    assert estimate[1:] == pytest.approx(widened, abs=0.03)
    assert estimate.high - estimate.low < 2  # resampled together, it would be near 70


def test_a_curves_band_is_that_of_every_possible_resample_widened():
    values = FIRST[:, :6]
    middle, band = statistics.estimate_curve(values)
    assert middle == pytest.approx(stats.trim_mean(values, 0.25, axis=1))
    band = middle + (band - middle) / (1.2**0.5 * stats.t.ppf(0.975, 5) / 1.96)
    every = stats.trim_mean(values[:, list(itertools.product(range(6), repeat=6))], 0.25, axis=2)
    assert (every < band[0][:, None]).mean(1) == pytest.approx(0.025, abs=0.015)
    assert (every > band[1][:, None]).mean(1) == pytest.approx(0.025, abs=0.015)


def test_the_probability_of_improvement_is_mann_and_whitneys_averaged():
    first, second = FIRST.round(), SECOND.round()  # with ties

    def chance(a, b, c, d, axis):
        options = {"axis": axis, "method": "asymptotic"}
        return sum(stats.mannwhitneyu(x, y, **options).statistic for x, y in ((a, b), (c, d))) / 216

    samples = [first[0], second[0], first[1], second[1]]
    estimate = statistics.estimate_improvement(list(zip(first, second, strict=True)))
    assert estimate.value == pytest.approx(chance(*samples, axis=0))


def test_there_is_no_interval_where_resampling_says_nothing():
    two, three = np.array([1.0, 5.0]), np.array([2.0, 3.0, 4.0])
    np.testing.assert_equal(statistics.estimate_mean([two]), (3, np.nan, np.nan))
    assert statistics.estimate_curve(two[None])[1] is None
    np.testing.assert_equal(statistics.estimate_improvement([(two, three)]), (0.5, np.nan, np.nan))


def test_runs_that_all_win_are_no_certainty():
    five = np.arange(5.0)  # Agresti and Coull's interval for 5 of 5: 0.783 ± 0.272
    assert statistics.estimate_improvement([(five + 9, five)]) == pytest.approx((1, 0.511, 1), 1e-3)


@pytest.mark.parametrize("count", [3, 4, 5, 6, 7, 8, 10, 12, 20])
def test_intervals_hold_the_truth_at_least_93_times_in_100(count):
    first, second = np.random.default_rng(count).normal(size=(2, 3000, count))
    low, high = statistics.estimate_curve(first)[1]
    assert 0.93 <= np.mean((low <= 0) & (high >= 0)) < 0.98
    truth = stats.norm.cdf(1.5 / 10**0.5)
    pairs = zip(first[:1000] + 1.5, 3 * second, strict=False)
    chances = [statistics.estimate_improvement([pair]) for pair in pairs]
    assert np.mean([low <= truth <= high for _, low, high in chances]) >= 0.93


@pytest.mark.parametrize("count", [3, 5])
def test_so_do_those_of_scores(count):
    samples = np.random.default_rng(count).normal(size=(400, count))
    estimates = (statistics.estimate_mean([scores]) for scores in samples)
    assert np.mean([low <= 0 <= high for _, low, high in estimates]) >= 0.93
