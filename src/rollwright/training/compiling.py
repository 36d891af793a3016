"""Compiling a whole program, with the options that suit its size."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from rollwright.compilation.sharing import Shared

Size = Literal["tiny", "small", "large"]

_MOST_PRODUCTS = 2**20  # of a small layer, for one batch
_MOST_TINY_ROWS = 32  # up to which XLA can write a product out in place of calling a library

# XLA orders operations so that threads can share them. For small networks, handing them over
# costs more than the work.
_IN_TURN: dict[str, str | bool] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_INLINE: dict[str, str | bool] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


def size_for(networks: Any, rows: int) -> Size:
    """Of a program that passes batches of this many rows through these networks."""
    if any(rows * array.size > _MOST_PRODUCTS for array in jax.tree.leaves(networks)):
        return "large"
    return "tiny" if rows <= _MOST_TINY_ROWS else "small"


@functools.cache
def options(size: Size) -> dict[str, str | bool] | None:
    """The `compiler_options` of a program, if this XLA knows them."""
    if size == "large" or jax.default_backend() != "cpu":
        return None
    chosen = _IN_TURN | _INLINE if size == "tiny" else _IN_TURN
    try:
        jax.jit(lambda same: same).lower(np.float32(0)).compile(chosen)
    except jax.errors.JaxRuntimeError:
        return None
    return chosen


def sized(
    function: Callable[..., Any],
    size: Size = "large",
    donated: tuple[int, ...] = (),
    static: int = 1,
) -> Shared:
    """A shared function with the options for its size."""
    return Shared(function, static, donated, tuple((options(size) or {}).items()))
