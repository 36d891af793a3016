"""Memory for a replay: refusing one that cannot fit, and setting aside what it may never use."""

import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from rollwright.errors import SettingError

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # it is experimental. Without it, a CPU reserves as an accelerator does
    buffer_callback = None  # type: ignore[assignment]

_SMALL = 2**24  # bytes that are quicker to clear than to set aside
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


def _is_paged(device: Any) -> bool:
    """Whether memory is taken only when it is first written."""
    return device.platform == "cpu" and buffer_callback is not None


def reservable(device: Any) -> int:
    """The bytes that one array may set aside, in case it needs them."""
    if _is_paged(device):
        return psutil.virtual_memory().total * 7 // 8  # Linux refuses more than it has in all
    return (device.memory_stats() or {}).get("bytes_limit", 0) // 4


def reserved(shape: Any, cleared: int, device: Any) -> jax.Array:
    """An array of this shape and type, with so many rows of zeros. The rest holds anything.

    `jnp.empty` writes zeros, and NumPy's memory is copied when it is donated. Only the result of
    a callback is both left alone by XLA and owned by it.
    """
    if size_of(shape) <= _SMALL or not _is_paged(device):
        return jax.device_put(np.zeros(shape.shape, shape.dtype), device, may_alias=False)

    def clear(context: Any, array: Any, rows: Any) -> None:
        np.asarray(array)[: int(np.asarray(rows))] = 0

    return buffer_callback(clear, shape)(jax.device_put(np.int32(cleared), device))
