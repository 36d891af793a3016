"""The checks that settings are declared with."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rollwright import registry
from rollwright.errors import SettingError, unknown
from rollwright.settings.declaration import Check, Expected


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Check:
    """A finite number in [low, high], or in (low, high] if `above`."""
    if high < math.inf and above:
        wanted = f"a number above {low:g}, up to {high:g}"
    elif high < math.inf:
        wanted = f"a number from {low:g} to {high:g}" if low > -math.inf else f"at most {high:g}"
    elif low > -math.inf:
        wanted = f"a number {'above' if above else 'of at least'} {low:g}"
    else:
        wanted = "a finite number"

    def check(value: Any) -> float:
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise Expected(wanted)
        try:
            result = float(value)
        except OverflowError:
            raise Expected(wanted) from None
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise Expected(wanted)
        return result

    return check


def bound(value: Any) -> float:
    """A positive limit. Infinity switches it off."""
    is_infinite = isinstance(value, numbers.Real) and value == math.inf
    return math.inf if is_infinite else number(0, above=True)(value)


def count(least: int = 1, most: float = math.inf) -> Check:
    """A whole number; `1e6` counts as one."""

    def check(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) or (
            isinstance(value, float) and value.is_integer()
        )
        if isinstance(value, bool) or not whole or value < least:
            raise Expected(f"a whole number of at least {least}")
        if value > most:
            raise Expected(f"at most {most:,}")
        return int(value)

    return check


def compiled_count(least: int = 1) -> Check:
    """A count that compiled code holds in 32 bits, with room to add to it."""
    return count(least, 2**30)


def flag(value: Any) -> bool:
    """True or False."""
    if isinstance(value, str) or getattr(value, "shape", ()) != () or value not in (True, False):
        raise Expected("True or False")
    return bool(value)


def text(value: Any) -> str:
    """A string or a path."""
    if not isinstance(value, str | os.PathLike):
        raise Expected("a string")
    return os.fspath(value)


def names(value: Any) -> tuple[str, ...]:
    """A list of names, or one name."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise Expected("a list of names")
    return tuple(items)


def keywords(value: Any) -> dict[str, Any]:
    """Keyword arguments to hand on."""
    if value is not None and not isinstance(value, Mapping):
        raise Expected("a dictionary")
    return dict(value or {})


def function(value: Any) -> Any:
    """Anything callable."""
    if not callable(value):
        raise Expected("a function")
    return value


def choice(kind: str, known: Sequence[str]) -> Check:
    """One of a few names."""

    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in known:
            raise SettingError(unknown(kind, value, known))
        return str(value)

    return check


def optional(check: Check) -> Check:
    """None, or what `check` accepts."""
    return lambda value: None if value is None else check(value)


def or_auto(check: Check) -> Check:
    """The same check, which also takes "auto"."""

    def check_unless_auto(value: Any) -> Any:
        try:
            return value if isinstance(value, str) and value == "auto" else check(value)
        except Expected as expected:
            raise Expected(f'"auto" or {expected}') from None

    return check_unless_auto


def steps_in(total: int, setting: float | str, *, least: int = 0, usual: int) -> int:
    """What a setting stands for in a run of `total` steps.

    A whole number is itself, and a fraction is that share of the run, but at `least` so many
    steps. "auto" is a tenth, up to the `usual` number.
    """
    if isinstance(setting, str):
        return min(max(total // 10, least), usual)
    return setting if isinstance(setting, int) else max(round(setting * total), least)


def learner(*others: str) -> Check:
    """A registered name or one of the `others`, as files spell it; or a class or an instance."""

    def check(value: Any) -> Any:
        if isinstance(value, type) and isinstance(vars(value).get("algorithm"), str):
            value = vars(value)["algorithm"]  # such as rw.SAC; a subclass would lose its code
        if isinstance(value, str):
            return choice("learner", [*others, *registry.algorithms()])(registry.canonical(value))
        registry.learner_class(value)
        return value

    return check
