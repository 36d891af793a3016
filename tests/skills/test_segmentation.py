import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import rollwright as rw
from rollwright.skills.changepoints import champ
from rollwright.skills.changepoints.models import MODELS, Noise, regressors


def straight(velocities, lengths):
    return np.cumsum(np.r_[[[3.0, 4.0]], np.repeat(velocities, lengths, 0)], 0)


def exhaustive(track, deviation, correlation, least):
    """Every segmentation, with lengths from N(3, 2²), scored by generalised least squares."""
    steps, prior = np.diff(track, axis=0) / deviation, stats.norm(3, 2)
    count, scores = len(steps), {}
    for start, stop in itertools.combinations(range(count + 1), 2):
        n, evidence = stop - start, []
        lower = np.linalg.cholesky(Noise(1, correlation).covariance(n))
        for model in MODELS:
            x, y = (
                np.linalg.solve(lower, a[start:stop]) for a in (regressors(track, model), steps)
            )
            squares = ((y - x @ np.linalg.lstsq(x, y)[0]) ** 2).sum()
            likelihood = -squares / 2 - 2 * np.log(lower.diagonal()).sum()
            evidence.append(likelihood - x.shape[1] * np.log(n) - np.log(4))
        chance = (prior.sf(n - 1) - (stop < count) * prior.sf(n)) / prior.sf(least - 1)
        scores[start, stop] = max(evidence) + np.log(chance) if n >= least else -np.inf
    cuts = (c for k in range(count) for c in itertools.combinations(range(1, count), k))
    return {cut: sum(map(scores.get, itertools.pairwise([0, *cut, count]))) for cut in cuts}


@pytest.mark.parametrize(("noise_on", "least"), [("steps", 1), ("positions", 1), ("steps", 2)])
def test_unpruned_it_equals_exhaustive_search(noise_on, least):
    correlation = float(noise_on == "positions")
    for seed in range(6):
        random = np.random.default_rng(seed)
        track = straight(random.normal(size=(3, 2)), [4, 3, 4]) + random.normal(0, 0.3, (12, 2))
        prior = {"mean_length": 3, "length_std": 2, "min_length": least}
        found = rw.skills.segment(track, 0.3, noise_on=noise_on, max_particles=None, **prior)
        totals = exhaustive(track, 0.3 * (1 + correlation) ** 0.5, correlation, least)
        assert totals[tuple(found.changepoints)] == pytest.approx(max(totals.values()), abs=1e-6)


@pytest.mark.parametrize("where", ["step_noise", "position_noise"])
def test_changes_and_the_noise_are_found_at_any_scale(where):
    random = np.random.default_rng(0)
    lengths, angles = random.integers(10, 40, 20), random.uniform(1.5, 4.5, 20).cumsum()
    track = straight(np.c_[np.cos(angles), np.sin(angles)], lengths)
    noise = random.normal(0, 0.1, track.shape)
    track = (track + (noise.cumsum(0) if where == "step_noise" else noise)) * [1e3, 1e-3] + 1e4
    found = rw.skills.segment(track)
    np.testing.assert_allclose(found.changepoints, lengths.cumsum()[:-1], atol=1)
    np.testing.assert_allclose(getattr(found, where), [100, 1e-4], 0.15)


def test_clean_tracks_are_cut_exactly_with_jumps_and_long_rests():
    velocities = [[0, 0], [0, 2], [-30, 7], [1, -1]]
    found = rw.skills.segment(straight(velocities, [400, 9, 1, 60]), models="constant")
    assert [each[:2] for each in found.segments] == [(0, 400), (400, 409), (409, 410), (410, 470)]
    np.testing.assert_allclose([each.parameters for each in found.segments], velocities, atol=1e-9)
    assert not len(rw.skills.segment(np.ones((300, 2))).changepoints)


def test_each_segment_takes_its_own_model():
    turn = np.array([[np.cos(0.2), -np.sin(0.2)], [np.sin(0.2), np.cos(0.2)]])
    track = list(straight([[1.0, 0.5]], 100))
    for _ in range(100):
        track.append(0.99 * turn @ track[-1])
    for _ in range(100):
        track.append(track[-1] + turn.T @ (track[-1] - track[-2]))
    first, second, third = rw.skills.segment(track, 0.01).segments
    assert (first[:3], second[:3], third[:3]) == (
        (0, 100, "constant"),
        (100, 200, "position"),
        (200, 300, "velocity"),
    )
    np.testing.assert_allclose(
        [second.parameters, third.parameters], [0.99 * turn, turn.T], atol=1e-6
    )


def test_pruning_keeps_the_limit_and_each_particle_with_its_due_chance():
    survivors = jax.jit(jax.vmap(champ._survivors, (None, None, None, 0)), static_argnums=(1, 2))
    luck = (np.arange(1000) + 0.5) / 1000
    with jax.enable_x64(True):
        kept = np.array(survivors(np.log([1, 50, 2, 3, 20, 4.0]), 4, 1, luck))
        spread = np.array(survivors(-100.0 * np.arange(6), 4, 1, luck))
        assert survivors(np.zeros(6), 4, 2, luck).all()  # within the slack
    np.testing.assert_allclose(kept.mean(0), [0.2, 1, 0.4, 0.6, 1, 0.8], atol=0.002)
    assert set(kept.sum(1)) == set(spread.sum(1)) == {4}


@pytest.mark.parametrize(
    ("track", "options", "message"),
    [
        ([[1, 2]], {}, "at least 2 steps"),
        ([[1, 2], [3]], {}, "ragged"),
        ([1, 2, np.nan, 3], {}, "Row 2"),
        ([1, 2, 3], {"noise": 0}, "noise must be"),
        ([1, 2, 3], {"noise": [1, 2]}, "2 entries, for 1 dimensions"),
        ([1, 2, 3], {"models": ["velocty"]}, "Did you mean 'velocity'"),
    ],
)
def test_bad_input_is_refused(track, options, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.skills.segment(track, **options)
