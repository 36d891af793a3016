import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

from rollwright.objectives import (
    categorical_bounds,
    gaussian_bounds,
    gaussian_kl_range,
)


@pytest.mark.parametrize(("p", "bounds"), [(0.1, (0.4238, 1.8890)), (0.5, (0.7587, 1.2413))])
def test_listed_discrete_values(p, bounds):
    np.testing.assert_allclose(categorical_bounds(jnp.array(p), 0.03), bounds, atol=1e-4)


@pytest.mark.parametrize(("z", "bounds"), [(1, (0.7457, 1.2542)), (-2, (0.3919, 1.7655))])
def test_listed_gaussian_values(z, bounds):
    np.testing.assert_allclose(gaussian_bounds(jnp.float32([z]), 0.03), bounds, atol=1e-4)


@pytest.mark.parametrize("delta", [0.001, 0.03, 0.3])
def test_discrete_bounds_lie_on_the_kl_ball(delta):
    p = np.array([0.01, 0.2, 0.7, 0.9])
    for ratio in np.float64(categorical_bounds(jnp.float32(p), delta)):
        kl = stats.entropy([p, 1 - p], [p * ratio, 1 - p * ratio])
        np.testing.assert_allclose(kl, delta, rtol=5e-3)


@pytest.mark.parametrize("delta", [0.001, 0.03, 0.2])
@pytest.mark.parametrize("z", [0, 1e-4, 0.1, 0.5, 1, 3, 5])
def test_gaussian_bounds_are_the_extremes_found_by_brute_force(z, delta):
    def slack(variance):
        return 2 * delta - (variance - 1 - np.log(variance))

    variance = np.linspace(optimize.brentq(slack, 1e-6, 1), optimize.brentq(slack, 1, 9), 20_001)
    mean = np.sqrt(np.maximum(slack(variance), 0)) * [[-1], [1]]
    ratios = stats.norm(mean, np.sqrt(variance)).pdf(z) / stats.norm.pdf(z)
    found = gaussian_bounds(jnp.float32([z]), delta)
    np.testing.assert_allclose(found, [ratios.min(), ratios.max()], rtol=2e-3)


@pytest.mark.parametrize("size", [1, 6])
def test_the_derived_range_gives_the_mean_action_the_clip_range(size):
    assert gaussian_bounds(jnp.zeros(size), gaussian_kl_range(0.2, size))[1] == pytest.approx(
        1.2, 1e-4
    )


def test_extremes_are_capped_and_a_range_of_zero_allows_no_move():
    assert gaussian_bounds(jnp.array([40.0]), 0.03) == gaussian_bounds(jnp.array([5.0]), 0.03)
    assert categorical_bounds(jnp.array(1.0), 0.03) == categorical_bounds(jnp.array(0.99), 0.03)
    np.testing.assert_allclose(gaussian_bounds(jnp.array([1.0]), 0.0), 1, atol=1e-3)
    np.testing.assert_allclose(categorical_bounds(jnp.array(0.3), 0.0), 1, atol=1e-3)
