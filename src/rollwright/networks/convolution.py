"""The convolutional encoder of Mnih et al. (2015)."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from rollwright.errors import SpaceError
from rollwright.maths.convolution import convolve_blocks, convolve_natively, to_blocks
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

    @property
    def weight(self) -> Float[Array, "kernel kernel inputs outputs"]:
        return self.patch.weight.reshape(self.kernel, self.kernel, -1, len(self.patch.bias))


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
        features: Array = jax.lax.platform_dependent(
            images.reshape(-1, *images.shape[-3:]),
            cpu=functools.partial(self._in_pieces, scale=scale),
            default=functools.partial(self._natively, scale=scale),
        )
        features = features.reshape(*images.shape[:-3], -1)
        return features if self.output is None else jax.nn.relu(self.output(features))

    def _natively(self, images: Array, scale: float) -> Array:
        features = images.astype(jnp.float32) / scale
        if self.channels_first:
            features = jnp.moveaxis(features, 1, -1)
        for layer in self.convolutions:
            features = convolve_natively(features, layer.weight, stride=layer.stride)
            features = jax.nn.relu(features + layer.patch.bias)
        return features.reshape(len(images), -1)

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
