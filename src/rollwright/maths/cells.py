"""Recurrent cells. A cell's whole memory is one vector, and zero starts an episode."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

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


def scan_cell(
    cell: Cell,
    weight: Float[Array, "size gates"],
    from_inputs: Float[Array, "time batch gates"],
    memory: Float[Array, "batch memory"],
    ended: Bool[Array, "time batch"],
    nudges: Float[Array, "time batch gates"] | None = None,
) -> tuple[Float[Array, "time batch size"], Float[Array, "time batch size"]]:
    """Each step's output, and the earlier output that it started from.

    Everything is forgotten after a step that `ended`. `nudges` are added to the recurrent terms.
    """
    size = len(weight)

    def step(
        memory: Array, row: tuple[Array, Array, Array | None]
    ) -> tuple[Array, tuple[Array, Array]]:
        from_input, end, nudge = row
        earlier = memory[:, :size]
        from_hidden = earlier @ weight
        memory = cell(memory, from_input, from_hidden if nudge is None else from_hidden + nudge)
        return jnp.where(end[:, None], 0.0, memory), (memory[:, :size], earlier)

    return jax.lax.scan(step, memory, (from_inputs, ended, nudges))[1]
