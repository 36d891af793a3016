"""The optimiser's kernels against Optax and NumPy."""

import contextlib

import jax
import numpy as np
import optax
import pytest

from rollwright import kernels
from rollwright.kernels.optimizer import global_norm, permutation
from rollwright.learners import Optimizer

PATHS = pytest.mark.parametrize(
    "path", [contextlib.nullcontext, kernels.plain], ids=["native", "plain"]
)


def arrays(*sizes):
    return [np.random.default_rng(size).standard_normal(size, np.float32) for size in sizes]


def loss(networks, aim):
    return sum(((each - aim) ** 2).sum() for each in networks), {}


def descended(networks, *arguments, aims=(1.0, -2.0, 0.5), **options):
    def step(before, aim):
        networks, state, metrics = Optimizer(before[0], *arguments, **options).once(
            loss, before[1], aim
        )
        return (networks, state), metrics["gradient_norm"]

    start = networks, Optimizer(networks, *arguments, **options).initial_state()
    (networks, _), norms = jax.lax.scan(step, start, np.float32(aims))
    return networks, norms


@PATHS
@pytest.mark.parametrize(("name", "sizes"), [("adam", (1, 17, 64)), ("adamw", (3, 40_001))])
def test_adam_is_optaxs_with_clipping_and_weight_decay(path, name, sizes):
    def by_optax(rate):
        parts = [optax.add_decayed_weights(0.1), optax.scale_by_adam(0.8, 0.95, 1e-3)]
        return optax.chain(*(parts if name == "adam" else parts[::-1]), optax.scale(-rate))

    options = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
    with path():
        found, norms = descended(arrays(*sizes), name, options, 0.01, max_norm=5.0)
    with kernels.plain():
        wanted, _ = descended(arrays(*sizes), by_optax, None, 0.01, max_norm=5.0)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert norms[0] == pytest.approx(2 * np.linalg.norm(np.concatenate(arrays(*sizes)) - 1), 1e-5)


@PATHS
def test_a_step_that_is_not_finite_leaves_no_trace(path):
    with path():
        found, norms = descended(arrays(5, 3), aims=(1.0, np.nan, 0.5))
        wanted, _ = descended(arrays(5, 3), aims=(1.0, 0.5, np.inf))
    assert np.isnan(norms).tolist() == [False, True, False]
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def test_steps_can_be_mapped_and_differentiated():
    def outcome(rate):
        return loss(descended(arrays(5, 3), learning_rate=rate)[0], 0.0)[0]

    def meta_gradients():
        return jax.jit(jax.vmap(jax.value_and_grad(outcome)))(np.float32([0.01, 0.1]))

    found = meta_gradients(), jax.vmap(outcome)(np.float32([0.01, 0.1]))
    with kernels.plain():
        values, gradients = meta_gradients()
    np.testing.assert_allclose([*found[0], found[1]], [values, gradients, values], rtol=1e-4)


def test_the_norm_of_many_numbers_keeps_its_precision():
    parts = arrays(2**20 + 3, 1)
    wanted = np.linalg.norm(np.concatenate(parts).astype(float))
    assert global_norm(parts) == pytest.approx(wanted, 1e-6)


@pytest.mark.parametrize("size", [1, 1000])
def test_the_shuffle_is_the_plain_paths(size):
    shuffle = jax.jit(permutation, static_argnums=1)
    found = shuffle(jax.random.key(0), size)
    with kernels.plain():
        assert found.tolist() == shuffle(jax.random.key(0), size).tolist()
    assert sorted(found.tolist()) == list(range(size))
