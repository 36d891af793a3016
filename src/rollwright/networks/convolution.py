"""The convolutional encoder of Mnih et al. (2015)."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollwright.errors import SpaceError
from rollwright.maths.layout import Leaf
from rollwright.networks.layers import Dense, Initializer

_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
_SMALLEST_SIDE = 36


class Convolution(eqx.Module):
    """An unpadded convolution whose stride divides its kernel."""

    patch: Dense
    """Maps one patch, flattened by row, column and channel, to the output channels."""
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __call__(self, images: Float[Array, "batch height width channels"]) -> Array:
        weight = self.patch.weight.reshape(self.kernel, self.kernel, images.shape[-1], -1)
        result: Array = jax.lax.platform_dependent(
            images,
            weight,
            cpu=functools.partial(convolve_by_product, stride=self.stride),
            default=functools.partial(convolve_natively, stride=self.stride),
        )
        return result + self.patch.bias


def convolve_natively(images: Array, weight: Array, *, stride: int) -> Array:
    """XLA's convolution: right for accelerators, and very slow inside a loop on a CPU."""
    return jax.lax.conv_general_dilated(
        images, weight, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_by_product(images: Array, weight: Array, *, stride: int) -> Array:
    """The same as one matrix product: fold each stride into channels, then line up patches."""
    span = len(weight) // stride
    blocks = _space_to_depth(images, stride)
    rows, columns = blocks.shape[1] - span + 1, blocks.shape[2] - span + 1
    patches = jnp.concatenate(
        [blocks[:, i : i + rows, j : j + columns] for i in range(span) for j in range(span)], -1
    )
    matrix = _space_to_depth(jnp.moveaxis(weight, -1, 0), stride).reshape(weight.shape[-1], -1).T
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(len(images), rows, columns, -1)


def _space_to_depth(images: Array, block: int) -> Array:
    batch, height, width, _ = images.shape
    rows, columns = height // block, width // block
    tiles = images[:, : rows * block, : columns * block].reshape(batch, rows, block, columns, -1)
    return tiles.swapaxes(2, 3).reshape(batch, rows, columns, -1)


class NatureCNN(eqx.Module):
    """Three convolutions and a dense layer. The smaller outer axis is taken for the channels."""

    convolutions: tuple[Convolution, ...]
    output: Dense
    channels_first: bool = eqx.field(static=True)

    def __init__(self, leaf: Leaf, size: int, initializer: Initializer) -> None:
        self.channels_first = leaf.shape[0] < leaf.shape[2]
        first, second, third = leaf.shape
        height, width, channels = (second, third, first) if self.channels_first else leaf.shape
        if min(height, width) < _SMALLEST_SIDE:
            raise SpaceError(
                f"{leaf.label} is a {height}×{width} image, but the CNN needs at least "
                f"{_SMALLEST_SIDE}×{_SMALLEST_SIDE}. Use MlpPolicy, or an encoder of your own."
            )
        convolutions = []
        for outputs, kernel, stride in _LAYERS:
            patch = initializer.dense(kernel * kernel * channels, outputs)
            convolutions.append(Convolution(patch, kernel, stride))
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
            channels = outputs
        self.convolutions = tuple(convolutions)
        self.output = initializer.dense(height * width * channels, size)

    def __call__(self, images: Array) -> Float[Array, "*batch size"]:
        batch = images.shape[:-3]
        features = images.reshape(-1, *images.shape[-3:])
        if self.channels_first:
            features = jnp.moveaxis(features, 1, -1)
        for convolution in self.convolutions:
            features = jax.nn.relu(convolution(features))
        return jax.nn.relu(self.output(features.reshape(*batch, -1)))
