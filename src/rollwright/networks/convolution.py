"""The convolutional encoder of Mnih et al. (2015).

XLA's own convolution is right for accelerators, and very slow inside a loop on a CPU. A CPU with no
native kernels takes matrix products instead, with the batch as the last axis. So every copy moves
whole runs of numbers, and no large array is ever transposed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Shaped

from rollwright.kernels.layers import convolution_stack
from rollwright.kernels.primitives import are_floats, is_on
from rollwright.maths.layout import Leaf
from rollwright.networks.layers import Dense, Initializer, in_turn

_apart: Any = jax.lax.optimization_barrier


def to_blocks(
    images: Shaped[Array, "*more channels height width batch"], stride: int
) -> Shaped[Array, "*more block rows columns batch"]:
    """Fold each square of `stride` pixels into the channels, which leaves a stride of 1."""
    *more, channels, height, width, batch = images.shape
    rows, columns = height // stride, width // stride
    tiles = images[..., : rows * stride, : columns * stride, :].reshape(
        *more, channels, rows, stride, columns, stride, batch
    )
    return jnp.moveaxis(tiles, (-4, -2), (-6, -5)).reshape(*more, -1, rows, columns, batch)


def convolve_blocks(
    blocks: Float[Array, "block height width batch"],
    weight: Float[Array, "kernel kernel inputs outputs"],
    *,
    stride: int,
) -> Float[Array, "outputs rows columns batch"]:
    """The convolution of the images that `to_blocks` was given."""
    span, outputs = len(weight) // stride, weight.shape[-1]
    by_place = weight.reshape(span, stride, span, stride, -1, outputs).swapaxes(1, 2)
    if span == 2:  # multiplying every block by all four parts of the kernel copies no patches
        matrix = by_place.reshape(4, -1, outputs).swapaxes(1, 2).reshape(4 * outputs, -1)
        parts = _product(matrix, blocks.reshape(len(blocks), -1))
        return _overlaid(span, parts.reshape(4, outputs, *blocks.shape[1:]))
    patches = jnp.concatenate(_windows(span, [blocks] * span**2))
    result = _product(by_place.reshape(-1, outputs).T, patches.reshape(len(patches), -1))
    return result.reshape(outputs, *patches.shape[1:])


def _windows(span: int, grids: Any) -> list[Array]:
    """Of each grid, what one place in the kernel passes over."""
    rows, columns = (side - span + 1 for side in grids[0].shape[1:3])
    places = enumerate(np.ndindex(span, span))
    return [grids[index][:, i : i + rows, j : j + columns] for index, (i, j) in places]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _overlaid(span: int, parts: Array) -> Array:
    return functools.reduce(jnp.add, _windows(span, parts))


def _spread(span: int, _: None, gradient: Array) -> tuple[Array]:
    """JAX would add four whole arrays that are mostly zeros."""
    margins = [((i, span - 1 - i), (j, span - 1 - j)) for i, j in np.ndindex(span, span)]
    gradient = _apart(gradient)
    parts = _apart([jnp.pad(gradient, ((0, 0), *margin, (0, 0))) for margin in margins])
    return (_apart(jnp.concatenate(parts)).reshape(len(parts), *parts[0].shape),)


_overlaid.defvjp(lambda span, parts: (_overlaid(span, parts), None), _spread)


@jax.custom_vjp
def _product(matrix: Array, columns: Array) -> Array:
    return _apart(matrix) @ columns


def _pull_back(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """XLA's quick product takes no transposed left side, so that is transposed beforehand."""
    matrix, columns = saved
    return _apart(gradient @ columns.T), _apart(matrix.T) @ gradient


_product.defvjp(lambda *factors: (_product(*factors), factors), _pull_back)


LAYERS: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""Channels, kernel and stride."""
_SMALLEST_SIDE = 36
_PIXELS_AT_ONCE = 16 * 84 * 84  # on a CPU, so that patches stay in the cache


def _grid_layers(height: int, width: int) -> Iterator[tuple[int, int, int]]:
    """For a grid too small for `LAYERS`: 2×2 kernels, which halve it while it is large."""
    for channels in (16, 32, 64):
        kernel = min(2, height, width)
        stride = kernel if height * width > 12 * 12 else 1
        yield channels, kernel, stride
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1


class Convolution(eqx.Module):
    """An unpadded convolution whose stride divides its kernel."""

    patch: Dense
    """Maps one patch, flattened by row, column and channel, to the output channels."""
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    @property
    def weight(self) -> Float[Array, "kernel kernel inputs outputs"]:
        return self.patch.weight.reshape(self.kernel, self.kernel, -1, len(self.patch.bias))


class NatureCNN(eqx.Module):
    """Three convolutions and a dense layer. The smaller outer axis is taken for the channels.

    A grid under 36×36, such as MiniGrid's, gets smaller convolutions.
    """

    convolutions: tuple[Convolution, ...]
    output: Dense | None
    channels_first: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, leaf: Leaf, size: int, initializer: Initializer) -> None:
        """A `size` of 0 leaves the dense layer out."""
        channels_first = leaf.shape[0] < leaf.shape[2]
        first, second, third = leaf.shape
        height, width, channels = (second, third, first) if channels_first else leaf.shape
        layers = LAYERS
        if min(height, width) < _SMALLEST_SIDE:
            if first == second:  # a square grid, which may have more channels than cells in a row
                channels_first, (height, width, channels) = False, leaf.shape
            layers = tuple(_grid_layers(height, width))
        self.channels_first, convolutions = channels_first, []
        for outputs, kernel, stride in layers:
            patch = initializer.dense(kernel * kernel * channels, outputs)
            convolutions.append(Convolution(patch, kernel, stride))
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
            channels = outputs
        self.convolutions, self.size = tuple(convolutions), size or height * width * channels
        self.output = initializer.dense(height * width * channels, size) if size else None

    def __call__(self, images: Array, scale: float = 1.0) -> Float[Array, "*batch size"]:
        """The features of images that are first divided by `scale`."""
        rows = images.reshape(-1, *images.shape[-3:])
        rows = rows if rows.dtype == np.uint8 else rows.astype(jnp.float32)
        patches = [layer.patch for layer in self.convolutions]
        arrays = [array for patch in patches for array in (patch.weight, patch.bias)]
        windows = tuple((layer.kernel, layer.stride) for layer in self.convolutions)

        def by(convolve: Callable[..., Array], rows: Array) -> Array:
            options = {"channels_first": self.channels_first, "windows": windows}
            return convolve(rows, np.float32(scale), *arrays, **options).reshape(len(rows), -1)

        if is_on() and rows.size and are_floats(*arrays):
            features = by(convolution_stack, rows)
        else:
            features = jax.lax.platform_dependent(
                rows,
                cpu=functools.partial(self._in_pieces, scale=scale),
                default=functools.partial(by, convolution_stack.function),
            )
        features = features.reshape(*images.shape[:-3], -1)
        return features if self.output is None else in_turn(features, self.output, "relu")

    def _in_pieces(self, images: Array, scale: float) -> Array:
        """A few images at a time. The gradient lines patches up again, rather than keep them."""
        if not self.channels_first:
            images = jnp.moveaxis(images, -1, 1)
        pieces = -(-images[:, 0].size // _PIXELS_AT_ONCE)
        size = -(-len(images) // pieces)
        padded = jnp.pad(images, [(0, pieces * size - len(images)), (0, 0), (0, 0), (0, 0)])
        batch_last = jnp.moveaxis(padded.reshape(pieces, size, *images.shape[1:]), 1, -1)
        blocks = to_blocks(batch_last, self.convolutions[0].stride)  # once, while they are bytes
        convolve = functools.partial(self._by_products, scale=scale)
        if pieces == 1:
            return convolve(blocks[0])
        keep = jax.checkpoint_policies.save_only_these_names("features")
        features = jax.lax.map(jax.checkpoint(convolve, prevent_cse=False, policy=keep), blocks)
        return features.reshape(pieces * size, -1)[: len(images)]

    def _by_products(self, blocks: Array, scale: float) -> Array:
        features = blocks.astype(jnp.float32) / scale
        for index, layer in enumerate(self.convolutions):
            blocks = to_blocks(features, layer.stride) if index else features
            features = convolve_blocks(blocks, layer.weight, stride=layer.stride)
            features += layer.patch.bias[:, None, None, None]
            features = jax.nn.relu(checkpoint_name(features, "features"))
        return features.swapaxes(0, -1).reshape(features.shape[-1], -1)
