"""When a trace is made again, although a survey shows no change.

Each `learn`, evaluation and `collect` begins a new round. Code that a survey cannot see through is
traced once a round, and again whenever that has come to cost little.
"""

import contextlib
import functools
import sys
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from rollwright.compilation.inspection import origin
from rollwright.compilation.survey import Survey
from rollwright.errors import SettingError
from rollwright.settings.static import Static

T = TypeVar("T")

_PATIENCE = 50  # tracing again takes at most a fiftieth of the time

_round = object()
_version = jax.make_user_context()
"""Under another, JAX forgets its own traces."""


def renew() -> None:
    """Begin a round."""
    global _round  # noqa: PLW0603
    _round = object()


def current() -> object:
    """Something that is the same until the next round."""
    return _round


def configuration() -> Static[Any]:
    """JAX's settings, and any user's functions in place of ours, as this round found them."""
    return _configuration_in(_round)


@functools.lru_cache(maxsize=1)
def _configuration_in(round: object) -> Static[Any]:
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("rollwright.")]
    members = [member for module in modules for member in vars(module).values()]
    classes = dict.fromkeys(each for each in members if isinstance(each, type))
    members += [member for kind in classes for member in vars(kind).values()]
    functions = (each for each in members if type(each) is types.FunctionType)
    patches = Survey(each for each in functions if origin(each) == "user")
    return Static((repr(jax.config.values), patches.key))


class Warranty:
    """For how long a trace, which took these `seconds`, is known to be what its code would give."""

    def __init__(self, survey: Survey, seconds: float) -> None:
        self.survey, self._round = survey, _round
        self._expiry = time.monotonic() + _PATIENCE * seconds

    def covers(self, now: Survey) -> bool:
        """Whether it holds for code that has this survey."""
        if now is not self.survey and now.key != self.survey.key:
            return False
        return now.complete or (self._round is _round and time.monotonic() < self._expiry)


def warranted(
    name: str, survey: Callable[[], Survey], trace: Callable[[], T], numbers: Callable[[T], Any]
) -> tuple[T, Warranty]:
    """The result of tracing some code. Refuses code whose `numbers` differ from call to call."""
    before, began = survey(), time.monotonic()
    version = (hash(before.key), before.complete or began)
    with _version(version) if before.cached_by_jax else contextlib.nullcontext():
        result, after = trace(), survey()
        if not after.complete or after.key != before.key:
            if numbers(trace()) != numbers(result):
                raise SettingError(
                    f"{name} gives another result each time that it is called, but it is compiled, "
                    "so only one would count. Take random numbers from jax.random, keep counters "
                    "in arrays that are passed in, and change other values from a callback."
                )
            after = survey()
    return result, Warranty(after, time.monotonic() - began)
