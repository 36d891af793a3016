"""The errors that a user's input can cause, and the phrases that they share."""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import ParamSpec, TypeVar

__all__ = [
    "DiscoveryError",
    "DivergenceError",
    "EnvError",
    "MissingExtraError",
    "RollwrightError",
    "SettingError",
    "SpaceError",
    "StorageError",
]

P = ParamSpec("P")
R = TypeVar("R")


class RollwrightError(Exception):
    """Base of every error that a user's input can cause."""


class SettingError(RollwrightError, ValueError):
    """An argument is unknown, out of range, or at odds with another."""


class SpaceError(RollwrightError, ValueError):
    """A space is unsupported, or a value does not fit its space."""


class StorageError(RollwrightError):
    """A file is missing, damaged, of a newer format, or cannot be written."""


class MissingExtraError(RollwrightError, ImportError):
    """A feature needs a package that is not installed."""


class DivergenceError(RollwrightError):
    """An update gave a non-finite loss or parameter, and was discarded."""


class DiscoveryError(RollwrightError):
    """Skill discovery found nothing to control."""


class EnvError(RollwrightError):
    """An environment could not be made, failed, or returned something unusable."""

    def __init__(self, problem: str, env: int | None = None, detail: str = "") -> None:
        super().__init__(problem, env, detail)
        self.problem, self.env, self.detail = problem, env, detail
        self.step: int | None = None  # filled in by whoever counts the steps

    def __str__(self) -> str:
        where = "" if self.env is None else f" in environment {self.env}"
        when = "" if self.step is None else f" at step {self.step:,}"
        return f"{self.problem}{where}{when}. {self.detail}".rstrip()


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not a known `kind`, with the nearest spelling or else the choices."""
    by_folded = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_folded, n=1)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        return f"{message} Did you mean {by_folded[nearest[0]]!r}?"
    if 0 < len(by_folded) <= 40:
        return f"{message} Choose from: {', '.join(by_folded.values())}."
    return message


def spell_checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function refuse an unknown keyword with the nearest spelling."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() - known:
            raise SettingError(unknown("argument", name, known))
        return function(*args, **kwargs)

    return checking


def missing_extra(purpose: str, extra: str) -> MissingExtraError:
    """The error for a feature whose extra is not installed."""
    return MissingExtraError(
        f'{purpose} needs the "{extra}" extra: run pip install ".[{extra}]" in a clone of '
        f'rollwright, or pip install "rollwright[{extra}]" where rollwright is installed.'
    )


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        refusal = missing_extra(purpose, extra)
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise refusal from error
        cause = " ".join(str(error).split())
        problem = f"{module} is installed, but fails to import ({cause})."
        raise MissingExtraError(f"{problem} {refusal}") from error
