import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.maths import returns
from rollwright.training.normalizer import Moments


def test_a_timeout_bootstraps_and_a_termination_does_not():
    ones = jnp.ones(2)
    residuals = returns.td_residuals(
        ones, 2 * ones, 10 * ones, jnp.array([False, True]), discount=0.9
    )
    np.testing.assert_allclose(residuals, [8, -1])


@given(
    st.lists(st.tuples(st.floats(-5, 5), st.booleans()), min_size=6, max_size=6), st.floats(0, 1)
)
def test_advantages_are_discounted_sums_up_to_each_ending(rows, decay):
    residuals, ended = map(np.array, zip(*rows, strict=True))
    expected = []
    for start in range(6):
        last = next((t for t in range(start, 6) if ended[t]), 5)
        expected.append(sum(decay ** (t - start) * residuals[t] for t in range(start, last + 1)))
    found = jax.jit(returns.generalized_advantage)(
        jnp.float32(residuals)[:, None], jnp.array(ended)[:, None], decay=decay
    )
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


def test_running_returns_restart_with_each_episode():
    ended = jnp.array([[False], [True], [False]])
    carried, totals = returns.running_returns(
        jnp.array([4.0]), jnp.ones((3, 1)), ended, discount=0.5
    )
    assert (totals[:, 0].tolist(), carried.tolist()) == ([3, 2.5, 1], [1])


def test_standardize_uses_the_sample_deviation_and_spares_a_lone_value():
    np.testing.assert_allclose(returns.standardize(jnp.array([1.0, 2, 3])), [-1, 0, 1], atol=1e-6)
    assert returns.standardize(jnp.array([3.0])) == 3


def test_explained_variance():
    targets = jnp.array([0.0, 2, 4])
    assert returns.explained_variance(targets / 2, targets) == pytest.approx(0.75)
    assert np.isnan(returns.explained_variance(targets, jnp.ones(3)))


def test_moments_of_batches_equal_those_of_the_whole_far_from_zero():
    data = np.random.default_rng(0).normal([1000, -3], [0.5, 20], (600, 2)).astype(np.float32)
    moments = Moments(jnp.zeros(2), jnp.ones(2), jnp.zeros(()))
    rounding = moments._replace(variance=jnp.zeros(2))
    for batch in np.split(data, [5, 100]):
        moments, rounding = moments.including(jnp.asarray(batch), rounding)
    np.testing.assert_allclose(moments.mean, data.astype(float).mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, data.astype(float).var(0), rtol=1e-3)


def test_moments_of_a_long_rollout_keep_a_tiny_spread():
    data = np.random.default_rng(0).normal(1000.3, 0.01, (2**15, 2)).astype(np.float32)
    none = Moments(jnp.zeros(2), jnp.zeros(2), jnp.zeros(()))
    moments, _ = jax.jit(none.including)(data, none)
    np.testing.assert_allclose(moments.mean, data.astype(float).mean(0), atol=1e-4)
    np.testing.assert_allclose(moments.variance, data.astype(float).var(0), rtol=1e-2)
