import jax
import numpy as np
import pytest

from rollwright.networks.convolution import convolve_blocks, to_blocks


def by_xla(images, weight, *, stride):
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, weight, (stride,) * 2, "VALID", None, None, layouts)


def by_product(images, weight, *, stride):
    blocks = to_blocks(images.swapaxes(0, -1), stride)
    return convolve_blocks(blocks, weight, stride=stride).swapaxes(0, -1)


@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_matrix_product_is_a_convolution_with_the_same_gradients(kernel, stride):
    normal = np.random.default_rng(0).standard_normal
    images, weight = normal((2, 21, 18, 3), np.float32), normal((kernel, kernel, 3, 5), np.float32)

    def both_ways(convolve):
        outputs, pull_back = jax.vjp(lambda *each: convolve(*each, stride=stride), images, weight)
        return outputs, *pull_back(jax.numpy.sin(np.arange(outputs.size)).reshape(outputs.shape))

    results = jax.jit(lambda: (both_ways(by_product), both_ways(by_xla)))()
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3)
