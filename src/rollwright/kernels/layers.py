"""Dense stacks, convolutions and recurrent cells: what each kernel computes, in plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rollwright.kernels.primitives import Differentiable, Shape
from rollwright.maths.cells import gru, lstm, scan_cell

ACTIVATIONS = (None, "relu", "tanh")
"""Those that a dense stack can apply, in the order of `Activation` in the C++."""
MOST_LAYERS = 16


class _DenseStack(Differentiable):
    """(rows of inputs, each layer's weight and bias; `activations`) → the last layer's outputs."""

    name, takes_rows = "dense_stack", True

    def function(self, *operands: Any, activations: Sequence[Any] = (), **_: Any) -> Array:
        features, weights, biases = operands[0], operands[1::2], operands[2::2]
        for weight, bias, activation in zip(weights, biases, activations, strict=True):
            features = features @ weight + bias
            features = getattr(jax.nn, activation)(features) if activation else features
        return features

    def layout(self, *operands: Any, **_: Any) -> Sequence[Shape]:
        (rows, width), shapes = operands[0].shape, []
        for weight, bias in zip(operands[1::2], operands[2::2], strict=True):
            _require(weight.shape == (width, *bias.shape), "dense layer", width, weight, bias)
            shapes.append((rows, width := bias.size))
        return [shapes[-1], *shapes[:-1]]

    def options(self, activations: Sequence[Any] = (), **_: Any) -> Sequence[int]:
        return [ACTIVATIONS.index(each) for each in activations]


class _ConvolutionStack(Differentiable):
    """(images, their scale, each layer's weight and bias; `channels_first`, `windows`) → features.

    A window is a kernel's size and its stride. A weight has a row for each pixel and channel of a
    patch. Every layer ends in ReLU, and has its channels last.
    """

    name, takes_rows = "convolution_stack", True

    def function(self, *operands: Any, **parameters: Any) -> Array:
        images, scale, *arrays = operands
        features = images.astype(jnp.float32) / jax.lax.stop_gradient(scale)
        if parameters["channels_first"]:
            features = jnp.moveaxis(features, 1, -1)
        layers = zip(arrays[::2], arrays[1::2], parameters["windows"], strict=True)
        for weight, bias, (kernel, stride) in layers:
            features = jax.lax.conv_general_dilated(
                features,
                weight.reshape(kernel, kernel, -1, len(bias)),
                (stride, stride),
                "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            features = jax.nn.relu(features + bias)
        return features

    def layout(self, *operands: Any, **parameters: Any) -> Sequence[Shape]:
        (count, *sides), shapes = operands[0].shape, []
        channels = sides.pop(0 if parameters["channels_first"] else 2)
        layers = zip(operands[2::2], operands[3::2], parameters["windows"], strict=True)
        for weight, bias, (kernel, stride) in layers:
            fits = min(sides) >= kernel and weight.shape == (kernel**2 * channels, *bias.shape)
            _require(fits, "convolution", (*sides, channels), weight, bias)
            sides, channels = [(side - kernel) // stride + 1 for side in sides], bias.size
            shapes.append((count, *sides, channels))
        return [shapes[-1], *shapes[:-1]]

    def options(self, **parameters: Any) -> Sequence[int]:
        windows = parameters["windows"]
        return [parameters["channels_first"], *(each for window in windows for each in window)]


class _Unroll(Differentiable):
    """(weight, input terms, first memory, `ended`) → outputs of an LSTM or a GRU."""

    name = "unroll"

    def function(self, *operands: Any, **_: Any) -> Array:
        size, gates = operands[0].shape
        return scan_cell(lstm if gates == 4 * size else gru, *operands)[0]

    def layout(self, *operands: Any, **_: Any) -> Sequence[Shape]:
        weight, from_inputs, memory, ended = operands
        (size, gates), (time, batch) = weight.shape, ended.shape
        is_cell = (gates, memory.shape) in (
            (4 * size, (batch, 2 * size)),
            (3 * size, (batch, size)),
        )
        fits = is_cell and from_inputs.shape == (time, batch, gates)
        _require(fits, "recurrent layer", from_inputs.shape, weight, memory, ended)
        return [(time, batch, width) for width in (size, 4 * size, memory.shape[1])]


def _require(fits: bool, layer: str, inputs: Any, *arrays: Any) -> None:
    """The C++ trusts its shapes. JAX's own products raise this kind of error too."""
    if not fits:
        shapes = ", ".join(str(each.shape) for each in arrays)
        raise TypeError(
            f"A {layer} with arrays of shapes {shapes} cannot take inputs of size {inputs}."
        )


dense_stack, convolution_stack, unroll = _DenseStack(), _ConvolutionStack(), _Unroll()
