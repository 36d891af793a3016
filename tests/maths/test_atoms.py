import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.maths.projections import Support, _scattered, _summed

SUPPORT = Support(-1.0, 1.0, 5)


def test_the_nearer_atom_gets_more_and_an_exact_hit_stays():
    values, masses = jnp.array([[0.1, 0.5, -7, 1]]), jnp.array([[0.5, 0.25, 0.125, 0.125]])
    np.testing.assert_allclose(
        SUPPORT.project(values, masses), [[0.125, 0, 0.4, 0.35, 0.125]], 1e-6
    )


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4))
def test_projection_keeps_mass_and_mean(values):
    masses = np.array([[0.1, 0.2, 0.3, 0.4]])
    projected = SUPPORT.project(jnp.array([values]), masses)
    np.testing.assert_allclose(projected.sum(), 1, atol=1e-6)
    np.testing.assert_allclose(SUPPORT.mean(projected), masses @ values, atol=1e-6)


def test_the_accelerators_form_gives_the_same():
    place, probs = np.float32([[0, 0.25, 3, 4]]), np.float32([[0.1, 0.4, 0.3, 0.2]])
    for form in (_scattered, _summed):
        np.testing.assert_allclose(form(5, place, probs), [[0.4, 0.1, 0, 0.3, 0.2]], 1e-6)


@pytest.mark.parametrize(
    ("given", "ends"), [((None, None), (-3, 12)), ((-1.0, None), (-1, 12)), ((-1.0, 1.0), (-1, 1))]
)
def test_a_free_end_goes_to_the_mean_of_what_lies_beyond_it_but_not_for_a_thin_tail(given, ends):
    values = np.float32([[-3, 10, 20], [-99, 0, 99], [np.inf, np.nan, 0]])
    probs = np.float32([[0.5, 0.4, 0.1], [0.04, 0.92, 0.04], [0.5, 0.5, 0]])
    support = Support.between(*given, 4).covering(values, probs)
    np.testing.assert_allclose(support.atoms, np.linspace(*ends, 4), atol=1e-5)
    narrower = support.covering(values / 9, probs)
    assert (narrower.low, narrower.high) == (support.low, support.high)


@pytest.mark.parametrize("given", [(None, None), (3e4, None), (None, -3e4), (0.0, None)])
def test_a_new_support_has_its_ends_in_order(given):
    low, high = Support.between(*given, 2).atoms
    assert low < high
