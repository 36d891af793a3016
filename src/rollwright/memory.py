"""Refusing what cannot fit in memory, before it is allocated."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from rollwright.errors import SettingError

_SURE_TO_FIT = 2**24  # bytes. Asking the system would take longer than allocating these
_BYTES_TO_DRAW = 32  # for each weight: double precision, and the copies that QR makes
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(
    size: int,
    what: str,
    advice: str = "",
    *,
    device: Any = None,
    error: type[Exception] = SettingError,
) -> None:
    """Refuse `what`, which needs `size` bytes, if the host or this JAX device lacks them."""
    if size > _SURE_TO_FIT and size > (free := available(device)):
        problem = f"{what} needs {_amount(size)}, but {_amount(free)} of memory is available"
        raise error(f"{problem}. {advice}" if advice else problem)


def _amount(size: int) -> str:
    tenths = (max(size, 0) + 5 * 10**7) // 10**8  # in integers, which no size overflows
    return f"{tenths // 10:,}.{tenths % 10} GB"


def available(device: Any = None) -> int:
    """The bytes that this process could still take, on the host or on a JAX device."""
    if device is not None and (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = min([psutil.virtual_memory().available, *address_space_left()])
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def address_space_left() -> list[int]:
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


@dataclasses.dataclass
class _WeightLimit:
    left: float
    refusal: str


_limit = contextvars.ContextVar[_WeightLimit | None]("weight_limit", default=None)


@contextlib.contextmanager
def at_most_weights(count: float, refusal: str = "") -> Iterator[None]:
    """Within the block, new networks may have this many weights in all."""
    token = _limit.set(_WeightLimit(count, refusal))
    try:
        yield
    finally:
        _limit.reset(token)


def claim_weights(count: int) -> None:
    """Call before drawing one array of weights."""
    if (limit := _limit.get()) is not None:
        limit.left -= count
        if limit.left < 0:
            raise SettingError(limit.refusal)
    advice = "Check policy_kwargs, and the sizes of the spaces."
    require_memory(count * _BYTES_TO_DRAW, f"A layer of {count:,} weights", advice)
