"""LSTM and GRU cores. A core's whole memory is one vector, and zero starts an episode."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rollwright.kernels import layers as kernels
from rollwright.kernels.primitives import are_floats, is_on, on_cpu
from rollwright.maths.cells import Cell, gru, lstm, scan_cell
from rollwright.networks.layers import Dense, Initializer

_CELLS = {"lstm": (lstm, 4, 2), "gru": (gru, 3, 1)}  # with gates and memory, in widths


class RecurrentLayer(eqx.Module):
    """One layer's weights."""

    input: Dense
    weight: Float[Array, "size gates"]


class RecurrentCore(eqx.Module):
    """Stacked recurrent layers."""

    layers: tuple[RecurrentLayer, ...]
    cell: Cell = eqx.field(static=True)
    size: int = eqx.field(static=True)
    memory_size: int = eqx.field(static=True)

    def __init__(
        self, kind: str, inputs: int, size: int, depth: int, initializer: Initializer
    ) -> None:
        self.cell, gates, vectors = _CELLS[kind]
        self.size, self.memory_size = size, depth * vectors * size

        def draw(*rows: int) -> Any:
            return initializer.uniform((*rows, gates * size), size)

        self.layers = tuple(
            RecurrentLayer(Dense(draw(size if level else inputs), draw()), draw(size))
            for level in range(depth)
        )

    def step(self, features: Array, memory: Array) -> tuple[Array, Array]:
        """The output and the next memory, for any leading axes."""
        memories = []
        for layer, part in zip(self.layers, self._split(memory), strict=True):
            unbiased = Dense(layer.weight, jnp.zeros_like(layer.input.bias))
            from_hidden = unbiased(part[..., : self.size])
            memories.append(self.cell(part, layer.input(features), from_hidden))
            features = memories[-1][..., : self.size]
        return features, jnp.concatenate(memories, -1)

    def unroll(
        self,
        features: Float[Array, "time batch inputs"],
        memory: Float[Array, "batch memory"],
        ended: Bool[Array, "time batch"],
    ) -> Float[Array, "time batch size"]:
        """The outputs along sequences, forgetting everything after each step that `ended`."""
        for layer, part in zip(self.layers, self._split(memory), strict=True):
            operands = layer.weight, layer.input(features), part, ended
            plain = functools.partial(_unroll, self.cell)
            fits = self.cell in (lstm, gru) and are_floats(*operands[:3]) and ended.dtype == bool
            features = (
                on_cpu(kernels.unroll, plain, *operands) if fits and is_on() else plain(*operands)
            )
        return features

    def _split(self, memory: Array) -> list[Array]:
        return jnp.split(memory, len(self.layers), -1)


# The plain path.
# Differentiating a scan adds an outer product to the weight's gradient at every step, which
# costs more than the step. Instead, find the gradient of each step's recurrent term (that of a
# zero nudge added to it), and take all the outer products as one matrix product afterwards.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(cell: Cell, weight: Array, from_inputs: Array, memory: Array, ended: Array) -> Array:
    return scan_cell(cell, weight, from_inputs, memory, ended)[0]


def _unroll_forward(
    cell: Cell, weight: Array, from_inputs: Array, memory: Array, ended: Array
) -> tuple[Array, Any]:
    outputs, pull_back, earlier = jax.vjp(
        lambda inputs, start, nudges: scan_cell(cell, weight, inputs, start, ended, nudges),
        from_inputs,
        memory,
        jnp.zeros_like(from_inputs),
        has_aux=True,
    )
    return outputs, (pull_back, earlier)


def _unroll_backward(cell: Cell, saved: Any, gradient: Array) -> tuple[Array | None, ...]:
    pull_back, earlier = saved
    of_inputs, of_memory, of_nudges = pull_back(gradient)
    return jnp.einsum("tbi,tbo->io", earlier, of_nudges), of_inputs, of_memory, None


_unroll.defvjp(_unroll_forward, _unroll_backward)
