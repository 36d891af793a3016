"""JAX's devices, and how it calls them."""

import os
from typing import Any

import jax

from rollwright.errors import SettingError

# Every result is waited for, so handing CPU calls to another thread only costs time: a third of
# a small update on the host driver. JAX reads this once, when it first computes anything.
if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def find_device(name: str) -> Any:
    """The device that SB3 would call `name`."""
    if name == "auto":
        return jax.config.values["jax_default_device"] or jax.devices()[0]
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        present = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
        raise SettingError(f"There is no device {name!r}. JAX has: {present}.") from None
