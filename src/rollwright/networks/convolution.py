"""The convolutional encoder of Mnih et al. (2015)."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from rollwright.errors import SpaceError
from rollwright.maths.layout import Leaf
from rollwright.networks.layers import Dense, Initializer

LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
_SMALLEST_SIDE = 36
_PIXELS_AT_ONCE = 16 * 84 * 84  # on a CPU, so that patches stay in the cache


class Convolution(eqx.Module):
    """An unpadded convolution whose stride divides its kernel."""

    patch: Dense
    """Maps one patch, flattened by row, column and channel, to the output channels."""
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __call__(self, images: Float[Array, "batch height width channels"], cpu: bool) -> Array:
        weight = self.patch.weight.reshape(self.kernel, self.kernel, images.shape[-1], -1)
        convolve = convolve_by_product if cpu else convolve_natively
        return convolve(images, weight, stride=self.stride) + self.patch.bias


def convolve_natively(images: Array, weight: Array, *, stride: int) -> Array:
    """XLA's convolution: right for accelerators, and very slow inside a loop on a CPU."""
    return jax.lax.conv_general_dilated(
        images, weight, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_by_product(images: Array, weight: Array, *, stride: int) -> Array:
    """The same as one matrix product: fold each stride into channels, then line up patches.

    With a span of 2, patches cover one row, and the rows' results are added afterwards. That
    halves the copying, and gives the product a better shape.
    """
    span, outputs = len(weight) // stride, weight.shape[-1]
    blocks = _space_to_depth(images, stride)
    matrix = jnp.moveaxis(_space_to_depth(jnp.moveaxis(weight, -1, 0), stride), 0, -1)
    rows, columns = blocks.shape[1] - span + 1, blocks.shape[2] - span + 1
    if span != 2:
        patches = [blocks[:, i : i + rows, j : j + columns] for i, j in np.ndindex(span, span)]
        return _apply(jnp.concatenate(patches, -1), matrix.reshape(-1, outputs))
    pairs = jnp.concatenate([blocks[:, :, :-1], blocks[:, :, 1:]], -1)
    both = _apply(pairs, jnp.concatenate(list(matrix.reshape(2, -1, outputs)), -1))
    return both[:, :-1, :, :outputs] + both[:, 1:, :, outputs:]


def _apply(patches: Array, matrix: Array) -> Array:
    return _product(patches.reshape(-1, len(matrix)), matrix).reshape(*patches.shape[:-1], -1)


@jax.custom_vjp
def _product(patches: Array, matrix: Array) -> Array:
    return patches @ matrix


def _push_forward(patches: Array, matrix: Array) -> tuple[Array, tuple[Array, Array]]:
    return patches @ matrix, (patches, matrix)


def _pull_back(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # XLA's quick product takes no transposed left side, so transpose the narrow one beforehand.
    patches, matrix = saved
    apart: Any = jax.lax.optimization_barrier
    return gradient @ matrix.T, apart(apart(gradient.T) @ patches).T


_product.defvjp(_push_forward, _pull_back)


def _space_to_depth(images: Array, block: int) -> Array:
    batch, height, width, _ = images.shape
    rows, columns = height // block, width // block
    tiles = images[:, : rows * block, : columns * block].reshape(batch, rows, block, columns, -1)
    return tiles.swapaxes(2, 3).reshape(batch, rows, columns, -1)


class NatureCNN(eqx.Module):
    """Three convolutions and a dense layer. The smaller outer axis is taken for the channels."""

    convolutions: tuple[Convolution, ...]
    output: Dense | None
    channels_first: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, leaf: Leaf, size: int, initializer: Initializer) -> None:
        """A `size` of 0 leaves the dense layer out."""
        self.channels_first = leaf.shape[0] < leaf.shape[2]
        first, second, third = leaf.shape
        height, width, channels = (second, third, first) if self.channels_first else leaf.shape
        if min(height, width) < _SMALLEST_SIDE:
            raise SpaceError(
                f"{leaf.label} is a {height}×{width} image, but the CNN needs at least "
                f"{_SMALLEST_SIDE}×{_SMALLEST_SIDE}. Use MlpPolicy, or an encoder of your own."
            )
        convolutions = []
        for outputs, kernel, stride in LAYERS:
            patch = initializer.dense(kernel * kernel * channels, outputs)
            convolutions.append(Convolution(patch, kernel, stride))
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
            channels = outputs
        self.convolutions, self.size = tuple(convolutions), size or height * width * channels
        self.output = initializer.dense(height * width * channels, size) if size else None

    def __call__(self, images: Array, scale: float = 1.0) -> Float[Array, "*batch size"]:
        """The features of images that are first divided by `scale`."""
        convolve = functools.partial(self._convolve, scale=scale)
        features: Array = jax.lax.platform_dependent(
            images.reshape(-1, *images.shape[-3:]),
            cpu=functools.partial(self._in_pieces, functools.partial(convolve, cpu=True)),
            default=functools.partial(convolve, cpu=False),
        )
        features = features.reshape(*images.shape[:-3], -1)
        return features if self.output is None else jax.nn.relu(self.output(features))

    def _convolve(self, images: Array, scale: float, cpu: bool) -> Array:
        features = images.astype(jnp.float32) / scale
        if self.channels_first:
            features = jnp.moveaxis(features, 1, -1)
        for convolution in self.convolutions:
            features = jax.nn.relu(checkpoint_name(convolution(features, cpu), "features"))
        return features.reshape(len(images), -1)

    def _in_pieces(self, convolve: functools.partial[Array], images: Array) -> Array:
        """A few images at a time. The gradient lines patches up again, rather than keep them."""
        channels = images.shape[1 if self.channels_first else -1]
        pieces = -(-images.size // (channels * _PIXELS_AT_ONCE))
        if pieces <= 2:
            return convolve(images)
        size = -(-len(images) // pieces)
        padded = jnp.pad(images, [(0, pieces * size - len(images)), (0, 0), (0, 0), (0, 0)])
        keep = jax.checkpoint_policies.save_only_these_names("features")
        one = jax.checkpoint(convolve, prevent_cse=False, policy=keep)
        features = jax.lax.map(one, padded.reshape(pieces, size, *images.shape[1:]))
        return features.reshape(pieces * size, -1)[: len(images)]
