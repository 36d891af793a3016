"""A graph's linear layers and convolutions. Each run of them goes to one native kernel."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rollwright.kernels.layers import MOST_LAYERS, convolution_stack
from rollwright.kernels.primitives import are_floats, is_on, on_cpu
from rollwright.networks.layers import Dense, Step, in_turn
from rollwright.networks.translated.graph import Graph

_FUSED = {"linear": ("relu", "tanh"), "convolution": ("relu",)}
_NUDGE = 2.0**-30


class Layer(NamedTuple):
    """A weight, whose last two axes are inputs and outputs; a bias; and what follows them."""

    weight: Any
    bias: Any
    options: tuple[Any, ...]
    """A convolution's strides, dilations, padding before and after, and groups."""
    activation: str | None = None


class Run(NamedTuple):
    """Layers of one kind that follow each other, with nodes' indices in place of arrays."""

    kind: str
    source: int
    layers: tuple[Layer, ...]


def runs_of(graph: Graph) -> dict[int, Run | None]:
    """Each run under its last node, and None under its other nodes, which nothing else reads."""
    readers = collections.Counter(source for node in graph for source in node.inputs)
    runs: dict[int, Run | None] = {}
    for index, (operation, inputs, options) in enumerate(graph):
        run = runs.get(inputs[0]) if inputs and readers[inputs[0]] == 1 else None
        if operation in _FUSED:
            source, weight, *bias = inputs
            layer = Layer(weight, bias[0] if bias else None, options)
            if run and run.kind == operation and len(run.layers) < MOST_LAYERS:
                runs[source], runs[index] = None, run._replace(layers=(*run.layers, layer))
            else:
                runs[index] = Run(operation, source, (layer,))
        elif run and operation in _FUSED[run.kind] and run.layers[-1].activation is None:
            layers = (*run.layers[:-1], run.layers[-1]._replace(activation=operation))
            runs[inputs[0]], runs[index] = None, run._replace(layers=layers)
    return runs


def linear(features: Array, layers: list[Layer]) -> Array:
    """Apply linear layers to the last axis."""
    steps: list[Step] = []
    for weight, bias, _, activation in layers:
        steps += [Dense(weight, bias), *filter(None, [activation])]
    return in_turn(features, *steps)


def convolve(images: Array, layers: list[Layer], scale: float = 1.0) -> Array:
    """Apply convolutions to images that are divided by `scale`. Channels are last throughout."""
    plain = functools.partial(_by_xla, layers=layers, scale=scale)
    arrays = [array for layer in layers for array in (layer.weight, layer.bias)]
    if is_on() and are_floats(*arrays) and images.size and images.dtype in (np.uint8, np.float32):
        return on_cpu(functools.partial(_natively, layers=layers, scale=scale), plain, images)
    return plain(images)


def _by_xla(images: Array, layers: list[Layer], scale: float) -> Array:
    features = images.astype(layers[0].weight.dtype) / scale
    for weight, bias, (strides, dilations, before, after, groups), activation in layers:
        sides = "DHW"[-len(strides) :]
        features = bias + jax.lax.conv_general_dilated(
            features,
            weight,
            strides,
            list(zip(before, after, strict=True)),
            rhs_dilation=dilations,
            dimension_numbers=(f"N{sides}C", f"{sides}IO", f"N{sides}C"),
            feature_group_count=groups,
        )
        features = jax.nn.relu(features) if activation else features
    return features


def _natively(images: Array, layers: list[Layer], scale: float) -> Array:
    """The kernel takes square windows with no padding, and ends each layer in ReLU."""
    jax.eval_shape(lambda: _by_xla(images, layers, scale))  # the C++ trusts its options
    while layers:
        first, count = layers[0], 1
        if not _is_square(first):
            images = _by_xla(images, [first], scale)
        else:
            margins = [(0, 0), *zip(*first.options[2:4], strict=True), (0, 0)]
            images = jnp.pad(images, margins) if any(map(any, margins)) else images
            while first.activation and count < len(layers) and _can_follow(layers[count]):
                count += 1
            images = (_stack if first.activation else _without_relu)(images, scale, *layers[:count])
        layers, scale = layers[count:], 1.0
    return images


def _is_square(layer: Layer) -> bool:
    (strides, dilations, _, _, groups), window = layer.options, layer.weight.shape[:-2]
    return (dilations, groups) == ((1, 1), 1) and window[0] == window[1] and len({*strides}) == 1


def _can_follow(layer: Layer) -> bool:
    return _is_square(layer) and layer.options[2:4] == ((0, 0), (0, 0)) and bool(layer.activation)


def _stack(images: Array, scale: float, *layers: Layer) -> Array:
    arrays = [a for each in layers for a in (each.weight.reshape(-1, len(each.bias)), each.bias)]
    windows = tuple((len(each.weight), each.options[0][0]) for each in layers)
    return convolution_stack(
        images, np.float32(scale), *arrays, channels_first=False, windows=windows
    )


def _without_relu(images: Array, scale: float, layer: Layer) -> Array:
    """y = relu(y) − relu(−y), which is twice the work, and still far less than XLA's in a loop.

    Neither has a slope at zero, which a blank image gives under a zero bias. So that is avoided.
    """
    nudge = jnp.where(layer.bias == 0, np.float32(_NUDGE), np.float32(0))
    weight, bias = (jnp.concatenate([a, -a], -1) for a in (layer.weight, layer.bias + nudge))
    above, below = jnp.split(_stack(images, scale, layer._replace(weight=weight, bias=bias)), 2, -1)
    return above - below - nudge
