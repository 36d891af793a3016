"""Check that an installed rollwright has its native kernels, and that they compute what JAX does.

Every wheel must pass this. It needs nothing but the wheel.
"""

import functools

import jax
import numpy as np

from rollwright.kernels import layers, library

random = np.random.default_rng(0)


def normal(*shapes):
    return [random.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]


def check(kernel, *operands, **parameters):
    def value_and_gradients(function):
        value, pull_back = jax.vjp(functools.partial(function, **parameters), *operands)
        return [value, *(each for each in pull_back(value) if each.dtype == np.float32)]

    pairs = zip(value_and_gradients(kernel), value_and_gradients(kernel.function), strict=True)
    for native, plain in pairs:
        np.testing.assert_allclose(native, plain, atol=1e-4 * np.abs(plain).max())


print(f"JAX {jax.__version__}, {library.describe()}")
assert library.load() is not None

# These are large enough to be shared among threads.
check(
    layers.dense_stack,
    *normal((301, 17), (17, 131), (131,), (131, 70), (70,), (70, 3), (3,)),
    activations=("relu", "tanh", None),
)
check(
    layers.convolution_stack,
    random.integers(256, size=(9, 4, 36, 36), dtype=np.uint8),
    np.float32(255),
    *normal((8 * 8 * 4, 32), (32,), (3 * 3 * 32, 19), (19,)),
    channels_first=True,
    windows=((8, 4), (3, 1)),
)
check(layers.unroll, *normal((70, 280), (20, 5, 280), (5, 140)), random.random((20, 5)) < 0.1)
