"""Dense layers that take any leading axes, initialised with NumPy so that nothing compiles."""

import contextlib
import contextvars
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import psutil
from jaxtyping import Array, Float

from rollwright.compilation.sharing import hook
from rollwright.errors import SettingError

_BYTES_TO_DRAW = 32  # for each weight: double precision, and the copies that QR makes
_SURE_TO_FIT = 2**20


@dataclasses.dataclass
class _Allowance:
    left: int
    refusal: str


_current = contextvars.ContextVar[_Allowance | None]("allowance", default=None)


@contextlib.contextmanager
def at_most(weights: int, refusal: str) -> Iterator[None]:
    """Within the block, networks may have this many weights in all."""
    token = _current.set(_Allowance(weights, refusal))
    try:
        yield
    finally:
        _current.reset(token)


def claim(weights: int) -> None:
    """Call before drawing one array of weights."""
    if (allowance := _current.get()) is not None:
        allowance.left -= weights
        if allowance.left < 0:
            raise SettingError(allowance.refusal)
    if weights > _SURE_TO_FIT and weights * _BYTES_TO_DRAW > psutil.virtual_memory().available:
        raise SettingError(
            f"A layer of {weights:,} weights does not fit in memory. Check policy_kwargs, and the "
            "sizes of the spaces."
        )


Activation = str | Callable[[Array], Array]

_NARROW = 8  # outputs


class Initializer(NamedTuple):
    """Draws weights as PyTorch and SB3 do."""

    generator: np.random.Generator
    orthogonal: bool

    def uniform(self, shape: tuple[int, ...], fan_in: int) -> Any:
        """Uniform within ±1/√fan_in."""
        claim(math.prod(shape))
        return (self.generator.uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(np.float32)

    def dense(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> "Dense":
        """A layer; `gain` scales it if it is orthogonal (Saxe et al. 2014)."""
        if not self.orthogonal:
            return Dense(self.uniform((inputs, outputs), inputs), self.uniform((outputs,), inputs))
        claim((inputs + 1) * outputs)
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
        if inputs.ndim == 2 and 1 < len(self.bias) <= _NARROW:
            # A CPU is quick only at products with a long last axis, so the batch goes there.
            apart: Any = jax.lax.optimization_barrier
            return apart(apart(self.weight.T) @ inputs.T).T + self.bias
        return inputs @ self.weight + self.bias


class Stack(eqx.Module):
    """Dense layers, each followed by the activation. With no layers, it is the identity."""

    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        activation: Activation,
        initializer: Initializer,
    ) -> None:
        sizes = [inputs, *widths]
        self.layers = tuple(map(initializer.dense, sizes, widths))
        self.activation, self.size = activation, sizes[-1]

    def __call__(self, features: Array) -> Array:
        for layer in self.layers:
            features = activate(self.activation, layer(features))
        return features


def activate(activation: Activation, features: Array) -> Array:
    """Apply an activation that may be given by name."""
    if activation == "gelu":
        return jax.nn.gelu(features, approximate=False)  # as in PyTorch
    if isinstance(activation, str):
        return getattr(jax.nn, activation)(features)
    return hook(activation, operator.call, features)
