"""Finding the build of the C++ in `csrc/` that suits this processor."""

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

import jax

from rollwright.errors import SettingError
from rollwright.kernels import build

TARGETS = tuple(build.TARGETS)
_KERNELS = (
    *("dense_stack", "dense_stack_backward", "convolution_stack", "convolution_stack_backward"),
    *("unroll", "unroll_backward", "global_norm", "adam", "sort"),
)
_MOST_THREADS = 8  # by default; RL's batches seldom have work for more


class _Choice(NamedTuple):
    library: ctypes.CDLL | None
    description: str


def load() -> ctypes.CDLL | None:
    """The library, known to JAX; or None for the plain path."""
    return _choose().library


def describe() -> str:
    """Which path a CPU takes, and why."""
    return _choose().description


@functools.cache
def _choose() -> _Choice:
    wanted = os.environ.get("ROLLWRIGHT_KERNELS")
    if wanted == "off":
        return _Choice(None, "plain JAX (ROLLWRIGHT_KERNELS=off)")
    try:
        path = _path_of(wanted)
        library = ctypes.CDLL(str(path))
        jax.devices("cpu")  # once that exists, a version that JAX refuses is refused here
        for name in _KERNELS:
            jax.ffi.register_ffi_target(f"rw_{name}", jax.ffi.pycapsule(library[f"rw_{name}"]))
    except (OSError, AttributeError, RuntimeError) as error:
        if wanted:
            raise SettingError(
                f"ROLLWRIGHT_KERNELS={wanted} cannot be used: {error}. Give off, one of "
                f"{', '.join(TARGETS)}, or the path of a library."
            ) from error
        reason = f"did not load: {error}" if any(build.LIBRARIES.glob("*.so")) else "were not built"
        return _Choice(None, f"plain JAX (the native kernels {reason})")
    library.rw_use_threads(threads())
    return _Choice(library, f"native kernels ({path.stem})")


def _path_of(wanted: str | None) -> Path:
    if wanted and wanted not in TARGETS:
        return Path(wanted).absolute()
    if build.is_stale():
        raise OSError("their C++ has changed since they were built, so install rollwright again")
    usable = TARGETS[: 1 + ctypes.CDLL(str(build.LIBRARIES / "baseline.so")).rw_widest_target()]
    if wanted and wanted not in usable:
        raise OSError("this processor lacks those instructions")
    return build.LIBRARIES / f"{wanted or usable[-1]}.so"


def threads() -> int:
    """How many cores a run may use."""
    if given := os.environ.get("ROLLWRIGHT_THREADS"):
        if not (given.isdecimal() and 1 <= int(given) <= 256):
            raise SettingError(f"ROLLWRIGHT_THREADS must be from 1 to 256, not {given!r}.")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
