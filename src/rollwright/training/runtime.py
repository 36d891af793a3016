"""JAX's devices and its persistent cache of compiled programs."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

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


@functools.cache
def enable_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has a cache already."""
    chosen = os.environ.get("ROLLWRIGHT_CACHE")
    if chosen == "off" or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = Path(chosen) if chosen else platformdirs.user_cache_path("rollwright") / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # the cache only saves time
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()  # JAX decides at its first compilation, which may be past
