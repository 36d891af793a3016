"""Refusing a replay that cannot fit in memory, before it is allocated."""

import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import psutil

from rollwright.errors import SettingError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def available(device: Any) -> int:
    """The bytes that this process could still take on a device."""
    if (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def require_room(needed: int, capacity: int, device: Any) -> None:
    """Refuse to take `needed` bytes if they are not there."""
    if needed > (free := available(device)):
        raise SettingError(
            f"A replay of {capacity:,} transitions needs {needed / 1e9:,.1f} GB, but "
            f"{free / 1e9:,.1f} GB of memory is available. Lower buffer_size."
        )
