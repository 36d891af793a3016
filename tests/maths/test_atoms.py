import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollwright.maths.atoms import Support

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
    for form in (Support(0, 4, 5)._scattered, Support(0, 4, 5)._summed):
        np.testing.assert_allclose(form(place, probs), [[0.4, 0.1, 0, 0.3, 0.2]], 1e-6)
