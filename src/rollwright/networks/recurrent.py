"""LSTM and GRU cores. A core's whole memory is one vector, and zero starts an episode."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rollwright.networks.layers import Dense, Initializer

Cell = Callable[[Array, Array, Array], Array]
"""(memory, input term, recurrent term) → next memory, whose first part is the output."""


def lstm(memory: Array, from_input: Array, from_hidden: Array) -> Array:
    """Hochreiter and Schmidhuber (1997). The memory is the output, then the cell."""
    admit, keep, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
    cell = jnp.split(memory, 2, -1)[1]
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jnp.concatenate([jax.nn.sigmoid(emit) * jnp.tanh(cell), cell], -1)


def gru(memory: Array, from_input: Array, from_hidden: Array) -> Array:
    """Cho et al. (2014), with the reset gate applied after the product."""
    inputs, hiddens = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset, keep = jax.nn.sigmoid(inputs[0] + hiddens[0]), jax.nn.sigmoid(inputs[1] + hiddens[1])
    return keep * memory + (1 - keep) * jnp.tanh(inputs[2] + reset * hiddens[2])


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
            from_hidden = part[..., : self.size] @ layer.weight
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
            features = _unroll(self.cell, layer.weight, layer.input(features), part, ended)
        return features

    def _split(self, memory: Array) -> list[Array]:
        return jnp.split(memory, len(self.layers), -1)


def _scan(
    cell: Cell, weight: Array, from_inputs: Array, memory: Array, ended: Array, nudges: Array
) -> tuple[Array, Array]:
    """Each step's output, and the earlier output that it started from."""
    size = len(weight)

    def step(memory: Array, row: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        from_input, end, nudge = row
        earlier = memory[:, :size]
        memory = cell(memory, from_input, earlier @ weight + nudge)
        return jnp.where(end[:, None], 0.0, memory), (memory[:, :size], earlier)

    return jax.lax.scan(step, memory, (from_inputs, ended, nudges))[1]


# Differentiating a scan adds an outer product to the weight's gradient at every step, which
# costs more than the step. Instead, find the gradient of each step's recurrent term (that of a
# zero nudge added to it), and take all the outer products as one matrix product afterwards.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(cell: Cell, weight: Array, from_inputs: Array, memory: Array, ended: Array) -> Array:
    return _scan(cell, weight, from_inputs, memory, ended, jnp.zeros_like(from_inputs))[0]


def _unroll_forward(
    cell: Cell, weight: Array, from_inputs: Array, memory: Array, ended: Array
) -> tuple[Array, Any]:
    outputs, pull_back, earlier = jax.vjp(
        lambda inputs, start, nudges: _scan(cell, weight, inputs, start, ended, nudges),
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
