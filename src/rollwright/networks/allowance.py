"""Refusing networks that are too large, before their weights are drawn."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import psutil

from rollwright.errors import SettingError

_BYTES_TO_DRAW = 32  # for each weight: double precision, and the copies that QR makes
_SURE_TO_FIT = 2**20


@dataclasses.dataclass
class _Allowance:
    left: int
    refusal: str


_current = contextvars.ContextVar[_Allowance | None]("allowance", default=None)


@contextlib.contextmanager
def at_most(weights: int, refusal: str) -> Iterator[None]:
    """Within the block, networks may have this many weights in all."""
    token = _current.set(_Allowance(weights, refusal))
    try:
        yield
    finally:
        _current.reset(token)


def claim(weights: int) -> None:
    """Call before drawing one array of weights."""
    if (allowance := _current.get()) is not None:
        allowance.left -= weights
        if allowance.left < 0:
            raise SettingError(allowance.refusal)
    if weights > _SURE_TO_FIT and weights * _BYTES_TO_DRAW > psutil.virtual_memory().available:
        raise SettingError(
            f"A layer of {weights:,} weights does not fit in memory. Check policy_kwargs, and the "
            "sizes of the spaces."
        )
