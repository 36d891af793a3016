"""Compiling a whole program, with the options that suit its size."""

import functools
from typing import Any

import jax
import numpy as np

_MOST_PRODUCTS = 2**20  # in one layer, for one batch

# XLA shares each matrix product among threads, and orders operations for running side by side.
# For small networks the handing over costs more than the work.
_FOR_SMALL_NETWORKS: dict[str, str | bool] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def is_small(networks: Any, rows: int) -> bool:
    """Whether batches of this many rows keep every layer of these networks small."""
    return all(rows * array.size <= _MOST_PRODUCTS for array in jax.tree.leaves(networks))


def options(*, small: bool) -> dict[str, Any] | None:
    """The `compiler_options` of a program."""
    return _FOR_SMALL_NETWORKS if small and _knows_options() else None


@functools.cache
def jitted(function: Any, *, small: bool = False, donated: tuple[int, ...] = ()) -> Any:
    """Compiled for each first argument. `donated` counts from the argument after that."""
    given_up = [index + 1 for index in donated]
    return jax.jit(
        function, static_argnums=0, donate_argnums=given_up, compiler_options=options(small=small)
    )


@functools.cache
def _knows_options() -> bool:
    """XLA may drop any of them."""
    if jax.default_backend() != "cpu":
        return False
    try:
        jax.jit(lambda same: same).lower(np.float32(0)).compile(_FOR_SMALL_NETWORKS)
    except jax.errors.JaxRuntimeError:
        return False
    return True
