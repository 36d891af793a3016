import jax
import numpy as np
import pytest


@pytest.mark.optimised
def test_a_mapped_product_and_sum_is_right_beyond_32768_rows():
    """JAX 0.10.2 gets this wrong on a CPU, which is why it is excluded."""
    rows, weight = np.random.default_rng(0).random((32_769, 3), np.float32), np.eye(3, dtype="f4")
    squares = jax.jit(jax.vmap(lambda row: ((jax.numpy.asarray(weight) @ row) ** 2).sum()))
    np.testing.assert_allclose(squares(rows), (rows**2).sum(1), 1e-5)
