"""Which device computes, and how an accelerator is kept to a CPU's arithmetic."""

import contextlib
import os
import warnings
from typing import Any

import jax

from rollwright.errors import SettingError

_REPEATABLE = "xla_gpu_deterministic_ops"


def default_device() -> Any:
    """Where JAX puts new arrays now."""
    chosen = jax.config.values["jax_default_device"]  # a device, or the name of a platform
    return jax.devices(chosen)[0] if isinstance(chosen, str | None) else chosen


def devices_named(name: str) -> list[Any]:
    """All those that "auto", "cuda" or "cuda:1" may stand for."""
    if name == "auto":
        return jax.local_devices(backend=default_device().platform)
    platform, _, index = name.partition(":")
    if platform in ("cuda", "mps") and not has_accelerator():  # as in SB3
        warnings.warn(f"JAX finds no device {name!r}, so this runs on the CPU.", stacklevel=3)
        return jax.local_devices()
    try:
        present = jax.local_devices(backend=platform)
        return [present[int(index)]] if index else present
    except (RuntimeError, ValueError, IndexError):
        listing = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        raise SettingError(f"There is no device {name!r}. JAX has: {listing}.") from None


def find_device(name: str) -> Any:
    """The device that SB3 would call `name`: JAX's default one, if that fits."""
    named = devices_named(name)
    return default_device() if default_device() in named else named[0]


def computing_on(device: Any) -> contextlib.AbstractContextManager[Any]:
    """A block in which this is the default device."""
    return contextlib.nullcontext() if device == default_device() else jax.default_device(device)


def on_accelerator() -> bool:
    """Whether code that is traced now is for a device that waits for the host at each branch."""
    return bool(default_device().platform != "cpu")


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """A block that traces products in float32, not TF32 or bfloat16, unless the user has chosen."""
    is_chosen = jax.config.values["jax_default_matmul_precision"] is not None
    if is_chosen or not has_accelerator():
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def repeatable() -> dict[str, Any]:
    """The compiler's option by which a GPU sums, scatters and convolves alike in every run."""
    is_chosen = f"--{_REPEATABLE}" in os.getenv("XLA_FLAGS", "")
    return {_REPEATABLE: True} if has_accelerator() and not is_chosen else {}


def has_accelerator() -> bool:
    """Whether JAX has found any."""
    return jax.default_backend() != "cpu"
