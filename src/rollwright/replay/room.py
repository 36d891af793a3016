"""Memory for a replay: refusing one that cannot fit, and setting aside what it may never use."""

import contextlib
import math
import sys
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
_KEPT_BACK = 2**29  # of a limit, for the compiler's threads and the programs that are yet to come
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def available(device: Any) -> int:
    """The bytes that this process could still take on a device."""
    if (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = min([psutil.virtual_memory().available, *_address_space()])
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def _address_space() -> list[int]:
    """The bytes left under each limit that counts memory once it is set aside, used or not."""
    if sys.platform == "win32":  # which commits all that it gives out
        return [psutil.virtual_memory().available]
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    held = process.memory_info()
    limits = [(psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)]
    softs = [(process.rlimit(limit)[0], used) for limit, used in limits]
    left = [soft - used for soft, used in softs if soft != psutil.RLIM_INFINITY]
    with contextlib.suppress(OSError):  # a sandbox may hide these
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            words = Path("/proc/meminfo").read_text().split()
            most, used = (int(words[words.index(n) + 1]) for n in ("CommitLimit:", "Committed_AS:"))
            left.append(1024 * (most - used))
    return left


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


def reservable(needed: int, device: Any) -> int:
    """The bytes that may be set aside, just in case, for arrays that are likely to use `needed`."""
    if not _is_paged(device):
        return (device.memory_stats() or {}).get("bytes_limit", 0) // 4
    limited = [needed + (left - needed - _KEPT_BACK) // 2 for left in _address_space()]
    return min([psutil.virtual_memory().total * 7 // 8, *limited])  # Linux refuses more than it has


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
