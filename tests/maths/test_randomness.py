import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rollwright.kernels.optimizer import permutation
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at, tick


@pytest.mark.parametrize("start", [5, 2**31 - 1, 2**32 - 1, 2**32 + 1, 2**40])
@pytest.mark.parametrize("steps", [-3, 0, 1, 3])
def test_the_clock_counts_past_32_bits(start, steps):
    assert (
        tick(jnp.asarray(step_count_at(start)), jnp.int32(steps)).tolist()
        == step_count_at(start + steps).tolist()
    )


def test_neighbouring_keys_give_independent_uniform_draws():
    clocks = np.array([step_count_at(count) for count in range(20_000)])
    keys = keys_at(base_keys(0, Stream.ACT, 2), clocks[:, None])
    draws = np.asarray(jax.vmap(jax.vmap(jax.random.uniform))(keys))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.01
    neighbours = [draws[1:, 0], draws[:-1, 0], draws[1:, 1]]
    np.testing.assert_allclose(np.corrcoef(neighbours), np.eye(3), atol=0.025)


def test_every_order_is_equally_likely():
    orders = jax.vmap(lambda key: permutation(key, 3))(jax.random.split(jax.random.key(0), 6000))
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert np.sort(distinct).tolist() == [[0, 1, 2]] * 6
    assert stats.chisquare(counts).pvalue > 0.01
