"""Quantile regression, and the searches of a trust-region step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollwright import maths


def test_the_quantile_loss_and_its_slope_by_hand():
    """At the levels ¼ and ¾, each with a target within 1 of it and another beyond."""
    quantiles, targets = jnp.array([0.0, 3.0]), jnp.array([0.5, 2.5])
    wanted = [(0.25 * 0.125 + 0.25 * 2) / 2, (0.25 * 2 + 0.25 * 0.125) / 2]
    np.testing.assert_allclose(maths.quantile_huber(quantiles, targets), wanted)
    slopes = jax.grad(lambda *both: maths.quantile_huber(*both).sum(), (0, 1))(quantiles, targets)
    np.testing.assert_allclose(slopes, [[-0.1875, 0.1875], [0, 0]])


@pytest.mark.parametrize("count", [20, 17, 3])
def test_the_lowest_are_kept_with_their_ties(count):
    values = np.random.default_rng(0).integers(6, size=(5, 20)).astype(np.float32)
    found = jax.jit(maths.lowest, static_argnums=1)(values, count)
    np.testing.assert_array_equal(np.sort(found), np.sort(values)[:, :count])


def test_conjugate_gradients_solve_in_as_many_steps_as_there_are_unknowns():
    matrix, b = jnp.array([[4.0, 1], [1, 3]]), jnp.array([1.0, 2])
    np.testing.assert_allclose(maths.conjugate_gradient(matrix.dot, b, 2), [1 / 11, 7 / 11], 1e-5)
    assert not maths.conjugate_gradient(matrix.dot, 0 * b, 2).any()


@pytest.mark.parametrize(("step", "tries", "wanted"), [(8, 4, 2), (8, 3, 1), (np.nan, 9, 1)])
def test_a_line_search_takes_the_first_good_point_or_stays(step, tries, wanted):
    point, is_found = maths.line_search(
        lambda x: x[0] < 2.5, jnp.ones(1), jnp.full(1, step), 0.5, tries
    )
    assert (point, is_found) == (wanted, wanted != 1)
