"""Unpadded convolutions whose stride divides their kernel, as one matrix product each.

XLA's own is right for accelerators, and very slow inside a loop on a CPU. Here the batch is the
last axis. So every copy moves whole runs of numbers, and no large array is ever transposed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

_apart: Any = jax.lax.optimization_barrier


def convolve_natively(
    images: Float[Array, "batch height width inputs"],
    weight: Float[Array, "kernel kernel inputs outputs"],
    *,
    stride: int,
) -> Float[Array, "batch rows columns outputs"]:
    """XLA's convolution."""
    return jax.lax.conv_general_dilated(
        images, weight, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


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
