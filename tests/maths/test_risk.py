import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.maths.risk import cvar

ATOMS, MASSES = np.array([-1.0, 0, 1]), np.array([0.2, 0.5, 0.3])


@pytest.mark.parametrize(("alpha", "expected"), [(0.3, -2 / 3), (1, 0.1), (0.1, -1), (0.8, -1 / 8)])
def test_the_boundary_atom_counts_in_part(alpha, expected):
    assert cvar(ATOMS, MASSES, alpha) == pytest.approx(expected)


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=20), st.data())
def test_it_is_the_mean_of_the_worst(values, data):
    count, values = data.draw(st.integers(1, len(values))), np.sort(values)
    evenly = np.full(len(values), 1 / len(values))
    assert cvar(values, evenly, count / len(values)) == pytest.approx(
        values[:count].mean(), abs=1e-9
    )
