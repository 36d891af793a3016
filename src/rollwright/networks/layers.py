"""Dense layers that take any leading axes, initialised with NumPy so that nothing compiles."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.compilation.sharing import hook
from rollwright.errors import SettingError
from rollwright.kernels.layers import ACTIVATIONS, MOST_LAYERS, dense_stack
from rollwright.kernels.primitives import are_floats, is_on
from rollwright.maths.randomness import numpy_generator
from rollwright.memory import claim_weights
from rollwright.networks.normalization import BatchNorm, Dropout, LayerNorm, layers_of

Activation = str | Callable[[Array], Array]
Step = str | Callable[[Array], Array]
"""A layer, or the name of an activation."""

_NARROW = 8  # outputs


class Initializer(NamedTuple):
    """Draws weights as PyTorch and SB3 do."""

    generator: np.random.Generator
    orthogonal: bool

    @classmethod
    def from_key(cls, key: PRNGKeyArray, *, orthogonal: bool = False) -> "Initializer":
        """For the key that `init` gets. Each layer takes the next numbers of one sequence."""
        return cls(numpy_generator(key), orthogonal)

    def uniform(self, shape: tuple[int, ...], fan_in: int) -> Any:
        """Uniform within ±1/√fan_in."""
        claim_weights(math.prod(shape))
        return (self.generator.uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(np.float32)

    def normal(self, shape: tuple[int, ...]) -> Any:
        """Standard normal."""
        claim_weights(math.prod(shape))
        return self.generator.standard_normal(shape, np.float32)

    def dense(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> "Dense":
        """A layer; `gain` scales it if it is orthogonal (Saxe et al. 2014)."""
        if not self.orthogonal:
            return Dense(self.uniform((inputs, outputs), inputs), self.uniform((outputs,), inputs))
        claim_weights((inputs + 1) * outputs)
        tall = self.generator.normal(size=(max(inputs, outputs), min(inputs, outputs)))
        basis, triangle = np.linalg.qr(tall)
        basis *= gain * np.sign(np.diag(triangle))
        weight: Any = np.ascontiguousarray(basis if inputs >= outputs else basis.T, np.float32)
        bias: Any = np.zeros(outputs, np.float32)
        return Dense(weight, bias)


class Dense(eqx.Module):
    """An affine map of the last axis."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if _suits_kernel(self, inputs):
            return _stack(inputs, [(self, None)])
        if inputs.ndim == 2 and 1 < len(self.bias) <= _NARROW:
            # A CPU is quick only at products with a long last axis, so the batch goes there.
            apart: Any = jax.lax.optimization_barrier
            return apart(apart(self.weight.T) @ inputs.T).T + self.bias
        return inputs @ self.weight + self.bias


class HiddenLayers(eqx.Module):
    """Layers of these `widths`, each dense → dropout → layer norm → activation. With no widths,
    this is the identity.

    `batch_norm(size)` makes a layer that goes before each dense layer and after the last, as in
    CrossQ.
    """

    layers: tuple[Dense, ...]
    dropouts: tuple[Dropout, ...]
    layer_norms: tuple[LayerNorm, ...]
    batch_norms: tuple[BatchNorm, ...]
    activation: Activation = eqx.field(static=True)
    size: int = eqx.field(static=True)
    """Of the output."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        activation: Activation,
        initializer: Initializer,
        *,
        layer_norm: bool = False,
        dropout_rate: float = 0.0,
        batch_norm: Callable[[int], BatchNorm] | None = None,
    ) -> None:
        if isinstance(activation, type) or holds_weights(activation):
            name = getattr(activation, "__name__", type(activation).__name__)
            raise SettingError(
                f"activation_fn must be a function, not a class or a layer with weights: {name}."
            )
        sizes = [inputs, *widths]
        self.layers = tuple(map(initializer.dense, sizes, widths))
        self.dropouts = tuple(Dropout(dropout_rate) for _ in widths) if dropout_rate else ()
        self.layer_norms = tuple(map(LayerNorm, widths)) if layer_norm else ()
        self.batch_norms = tuple(map(batch_norm, sizes)) if batch_norm else ()
        self.activation, self.size = activation, sizes[-1]

    def __call__(self, features: Float[Array, "*batch inputs"]) -> Float[Array, "*batch size"]:
        return in_turn(features, *self._steps())

    def _steps(self) -> Iterator[Step]:
        for index in range(len(self.layers)):
            for kind in (self.batch_norms, self.layers, self.dropouts, self.layer_norms):
                yield from kind[index : index + 1]
            yield as_step(self.activation)
        yield from self.batch_norms[-1:]


class MLP(eqx.Module):
    """`HiddenLayers`, which take the `options`, and then a linear output."""

    hidden: HiddenLayers
    output: Dense

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        outputs: int,
        activation: Activation,
        initializer: Initializer,
        **options: Any,
    ) -> None:
        self.hidden = HiddenLayers(inputs, widths, activation, initializer, **options)
        self.output = initializer.dense(self.hidden.size, outputs)

    def __call__(self, features: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return in_turn(features, self.hidden, self.output)


_DENSE, _HIDDEN = Dense.__call__, HiddenLayers.__call__  # a user's class may have another


def in_turn(features: Array, *steps: Step) -> Array:
    """Apply one step after another. Dense layers that follow each other become one kernel."""
    run: list[tuple[Any, str | None]] = []
    for step in itertools.chain(*map(_parts_of, steps)):
        if run and run[-1][1] is None and isinstance(step, str) and step in ACTIVATIONS:
            run[-1] = run[-1][0], step
        elif (
            type(step).__call__ is _DENSE
            and len(run) < MOST_LAYERS
            and _suits_kernel(step, features)
        ):
            run.append((step, None))
        else:
            features, run = _stack(features, run), []
            features = activate(step, features) if isinstance(step, str) else step(features)
    return _stack(features, run)


def as_step(activation: Activation) -> Step:
    """An activation, for `in_turn`."""
    return activation if isinstance(activation, str) else partial(activate, activation)


def _parts_of(step: Any) -> Iterable[Step]:
    return step._steps() if type(step).__call__ is _HIDDEN else [step]


def _suits_kernel(layer: Any, inputs: Array) -> bool:
    is_usual = are_floats(inputs, layer.weight, layer.bias) and inputs.ndim > 0
    return is_usual and layer.weight.shape[1:] == layer.bias.shape == (layer.bias.size,) and is_on()


def _stack(features: Array, run: Sequence[tuple[Dense, str | None]]) -> Array:
    if not run:
        return features
    arrays = (array for layer, _ in run for array in (layer.weight, layer.bias))
    rows, activations = features.reshape(-1, features.shape[-1]), tuple(name for _, name in run)
    return dense_stack(rows, *arrays, activations=activations).reshape(*features.shape[:-1], -1)


def holds_weights(tree: Any) -> bool:
    """Whether an Equinox module within it has an array that gradients would train."""
    return any(map(eqx.is_inexact_array, jax.tree.leaves(layers_of(eqx.Module, tree))))


def activate(activation: Activation, features: Array) -> Array:
    """Apply an activation that may be given by name."""
    if activation == "gelu":
        return jax.nn.gelu(features, approximate=False)  # as in PyTorch
    if isinstance(activation, str):
        return getattr(jax.nn, activation)(features)
    return hook(activation, _activated, features)


def _activated(activation: Callable[[Array], Array], features: Array) -> Array:
    result = activation(features)
    if getattr(result, "shape", None) != features.shape:
        raise SettingError(f"activation_fn must keep the shape of its input, but gave {result}.")
    return result
