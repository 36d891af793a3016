import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollwright.compilation.sharing import Shared

pytestmark = pytest.mark.optimised
ROWS = np.random.default_rng(0).random((32_769, 3), np.float32)
WEIGHT = np.diag(np.float32([1, 2, 3]))


def squares(weight, rows):
    return jax.vmap(lambda row: ((weight @ row) ** 2).sum())(rows)


def test_a_mapped_product_and_sum_is_right_beyond_32768_rows():
    """With its usual options, JAX 0.10.2 gets this wrong on a CPU."""
    found = Shared(squares, 0)(WEIGHT, ROWS)
    np.testing.assert_allclose(found, ((ROWS @ WEIGHT) ** 2).sum(1), 1e-5)


def test_so_is_its_gradient():
    gradient = jax.grad(lambda weight, rows: jnp.sqrt(squares(weight, rows)[-8:]).sum())
    last = ROWS[-8:].astype(float)
    outputs = last @ WEIGHT
    expected = (outputs / np.linalg.norm(outputs, axis=1, keepdims=True)).T @ last
    np.testing.assert_allclose(Shared(gradient, 0)(WEIGHT, ROWS), expected, 1e-5)
