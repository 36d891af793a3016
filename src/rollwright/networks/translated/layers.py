"""A graph's linear layers and convolutions. Each run of them goes to one native kernel."""

import collections
import functools
import itertools
import math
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
_MOST_PLACES = 128  # in a window that is traced place by place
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


def convolve(images: Array, layers: list[Layer], scale: float) -> Array:
    """Apply convolutions to images that are divided by `scale`. Channels are last throughout.

    XLA's own convolution is right for accelerators, and up to 60 times slower in a loop on a CPU.
    """
    usual = functools.partial(by_xla, layers=layers, scale=scale)
    layers = list(map(_ungrouped, layers))
    arrays = [array for layer in layers for array in (layer.weight, layer.bias)]
    if is_on() and are_floats(*arrays) and images.size and images.dtype in (np.uint8, np.float32):
        return on_cpu(functools.partial(_natively, layers=layers, scale=scale), usual, images)
    return jax.lax.platform_dependent(
        images,
        cpu=lambda images: functools.reduce(_by_patches, layers, images / np.float32(scale)),
        default=usual,
    )


def by_xla(images: Array, layers: list[Layer], scale: float) -> Array:
    """The definition of `convolve`. Tracing it checks all that the other ways rely on."""
    features = images / np.float32(scale)
    for weight, bias, (strides, dilations, before, after, groups), activation in layers:
        steps, margins = (*strides, *dilations, groups), (*before, *after)
        is_whole = all(type(each) is int for each in (*steps, *margins))
        if not (
            is_whole and min(steps) > 0 and min(margins) >= 0 and bias.shape == weight.shape[-1:]
        ):
            raise ValueError("a convolution's options or bias do not fit")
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
        if not features.size:
            raise ValueError("a convolution's window is larger than its input")
        features = jax.nn.relu(features) if activation else features
    return features


def _padded(images: Array, layer: Layer) -> Array:
    margins = [(0, 0), *zip(*layer.options[2:4], strict=True), (0, 0)]
    return jnp.pad(images, margins) if any(map(any, margins)) else images


def _by_patches(images: Array, layer: Layer) -> Array:
    """As a matrix product, over a copy of the image for each place in the window."""
    (strides, dilations, *_), window = layer.options, layer.weight.shape[:-2]
    if math.prod(window) > _MOST_PLACES:
        return by_xla(images, [layer], 1.0)
    images, parts = _padded(images, layer), []
    spare = np.subtract(images.shape[1:-1], np.multiply(np.subtract(window, 1), dilations))
    for place in np.ndindex(*window):
        first = np.multiply(place, dilations)
        ends = (
            (0, *first.tolist(), 0),
            (images.shape[0], *(first + spare).tolist(), images.shape[-1]),
        )
        parts.append(jax.lax.slice(images, *ends, (1, *strides, 1)))
    flat = layer._replace(weight=layer.weight.reshape(-1, len(layer.bias)))
    return linear(jnp.concatenate(parts, -1), [flat])


def _ungrouped(layer: Layer) -> Layer:
    """With zeros between the groups of channels, since one large product beats many small ones."""
    *options, groups = layer.options
    if groups == 1:
        return layer
    owners = np.arange(len(layer.bias)) * groups // len(layer.bias)
    weight = layer.weight[..., None, :, :] * (np.arange(groups)[:, None, None] == owners)
    weight = weight.reshape(*weight.shape[:-3], -1, len(layer.bias))
    return layer._replace(weight=weight, options=(*options, 1))


def _natively(images: Array, layers: list[Layer], scale: float) -> Array:
    """The kernel takes square windows with no padding, and ends each layer in ReLU."""
    while layers:
        first, count = layers[0], 1
        if not _is_square(first):
            images = _by_patches(images / np.float32(scale), first)
        elif not first.activation:
            images = _without_relu(_padded(images, first), scale, first)
        else:
            count += len(list(itertools.takewhile(_can_follow, layers[1:])))
            images = _stack(_padded(images, first), scale, *layers[:count])
        layers, scale = layers[count:], 1.0
    return images


def _is_square(layer: Layer) -> bool:
    (strides, dilations, *_), window = layer.options, layer.weight.shape[:-2]
    return dilations == (1, 1) and window[0] == window[1] and len({*strides}) == 1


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
