"""Compiled programs: one for equal traces, with options for its size. Only the latest are kept."""

import collections
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend import core

from rollwright.compilation.devices import has_accelerator, repeatable
from rollwright.compilation.graphs import Outline
from rollwright.compilation.regions import with_regions

_MOST_OPERATIONS = 40_000
"""In all kept programs. PPO's has 1,200, and takes some 500 of the 65,530 maps of a process."""
_LEAST_OPERATIONS = 200  # that a program counts as

# From 32,769 rows, JAX 0.10.2 gets sums of products wrong on a CPU if it hands them to YNNPACK.
# Nor can it compile a region that holds such a sum.
_PRODUCTS_ONLY = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_REPAIRS = {"0.10.2": {"xla_cpu_experimental_ynn_fusion_type": _PRODUCTS_ONLY}}

_lock = threading.Lock()

# Every result is waited for, so handing CPU calls to another thread only costs time: a third of a
# small update on the host driver. JAX reads this once, when it first computes anything. It cannot
# tell its default from a user's choice of the same, so the variable is how to ask for that.
if os.environ.get("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0").lower() in ("0", "false", "no", "off"):
    jax.config.update("jax_cpu_enable_async_dispatch", False)


Size = Literal["once", "tiny", "small", "large"]
"""A program that runs `once` costs only its compilation."""

_Options = dict[str, Any]

_MOST_PRODUCTS = 2**20  # of a small layer, for one batch
_MOST_TINY_ROWS = 32  # up to which XLA can write a product out in place of calling a library

# XLA orders operations so that threads can share them. For small networks, handing them over
# costs more than the work.
_IN_TURN: _Options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_INLINE: _Options = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_LEVEL = "xla_backend_optimization_level"
_SHORT_LOOPS: _Options = {_LEVEL: 2}  # they run as fast as with 3, and compile a sixth sooner
_ROUGH: _Options = {
    _LEVEL: 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}),
}
_OPTIONS = {
    "once": _ROUGH,
    "tiny": _IN_TURN | _SHORT_LOOPS | _INLINE,
    "small": _IN_TURN | _SHORT_LOOPS,
}


def size_for(networks: Any, rows: int) -> Size:
    """Of a program that passes batches of this many rows through these networks."""
    if any(rows * array.size > _MOST_PRODUCTS for array in jax.tree.leaves(networks)):
        return "large"
    return "tiny" if rows <= _MOST_TINY_ROWS else "small"


@functools.cache
def _tuning(size: Size) -> _Options:
    """The compiler's options for this size, if XLA knows them, except any that the user has set."""
    if size == "large" or has_accelerator():
        return {}
    ours, flags = _OPTIONS[size], os.getenv("XLA_FLAGS", "")
    if jax.config.values["jax_disable_most_optimizations"]:
        flags += f" --{_LEVEL}"
    chosen = {name: value for name, value in ours.items() if f"--{name}" not in flags}
    try:
        jax.jit(lambda same: same).lower(np.float32(0)).compile(chosen)
    except jax.errors.JaxRuntimeError:
        return {}
    return chosen


class Key(NamedTuple):
    """All that decides what the compiler makes."""

    outline: Outline
    donated: tuple[int, ...]
    size: Size


class MisfitError(Exception):
    """The arrays have other shapes or types than those that were traced."""


class Program:
    """A function from arrays to arrays, which JAX compiles when it is first called."""

    def __init__(self, name: str, closed: core.ClosedJaxpr, key: Key) -> None:
        def run(*arrays: Any, is_nested: bool = False) -> Any:
            if kinds_of(arrays) != expected:
                raise MisfitError
            return core.jaxpr_as_fun(closed if is_nested else with_regions(closed))(*arrays)

        expected, run.__name__ = kinds_of(closed.in_avals), name
        options = _REPAIRS.get(jax.__version__, {}) | _tuning(key.size) | repeatable() or None
        self.run: Any = jax.jit(run, donate_argnums=key.donated, compiler_options=options)
        """None once it has been dropped."""
        self.jaxpr: core.ClosedJaxpr | None = closed
        self.size = max(key.outline.size, _LEAST_OPERATIONS)
        self._key: Key | None = key

    def touch(self) -> None:
        """Put off dropping it."""
        with _lock:
            if self._key is not None:
                _kept.move_to_end(self._key)

    def _drop(self) -> None:
        self.run.clear_cache()
        self.run = self.jaxpr = self._key = None


_kept: collections.OrderedDict[Key, Program] = collections.OrderedDict()


def program_for(name: str, closed: core.ClosedJaxpr, key: Key) -> Program:
    """The program of this trace. Those that were used longest ago make room for a new one."""
    with _lock:
        if key not in _kept:
            program = Program(name, closed, key)
            while _kept and sum(e.size for e in (program, *_kept.values())) > _MOST_OPERATIONS:
                _kept.popitem(last=False)[1]._drop()
            _kept[key] = program
        _kept.move_to_end(key)
        return _kept[key]


def kinds_of(arrays: Sequence[Any]) -> list[Any]:
    """What JAX tells arguments apart by."""
    kinds = (each if hasattr(each, "weak_type") else jax.typeof(each) for each in arrays)
    return [(kind.shape, kind.dtype, kind.weak_type) for kind in kinds]
