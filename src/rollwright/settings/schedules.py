"""Hyperparameters that change with the remaining progress, which falls from 1 to 0."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.errors import SettingError
from rollwright.settings.checks import number
from rollwright.settings.declaration import Check, Expected, Settings, checked

Floats = NDArray[np.float64]


class Schedule(abc.ABC):
    """A function of the remaining progress that can be read at many points at once."""

    @abc.abstractmethod
    def at(self, remaining: Floats) -> Floats:
        """The value at each point."""

    def __call__(self, progress_remaining: float) -> float:
        """The value at one point. The remaining progress falls from 1 to 0."""
        return float(self.at(np.array([progress_remaining], np.float64))[0])


@dataclasses.dataclass(frozen=True)
class Linear(Schedule):
    """Hold `start` until `start_fraction` of training is done; reach `end` at `end_fraction`."""

    start: float
    """The value at first."""
    end: float = 0.0
    """The value in the end."""
    end_fraction: float = 1.0
    """The share of training after which it is `end`."""
    start_fraction: float = 0.0
    """The share of training for which it stays at `start`."""

    def __post_init__(self) -> None:
        checked("start", self.start, number())
        checked("end", self.end, number())
        checked("end_fraction", self.end_fraction, number(0, 1))
        checked("start_fraction", self.start_fraction, number(0, self.end_fraction))

    def at(self, remaining: Floats) -> Floats:
        fractions = [self.start_fraction, self.end_fraction]
        return np.interp(1 - remaining, fractions, [self.start, self.end], left=self.start)


class Table(Schedule):
    """A Python function as numbers, so that a checkpoint can hold it without pickle.

    Training reads the table, never the function, so a loaded run gets the very same values.
    The table also covers an even grid, which serves a loaded agent on a new horizon.
    """

    GRID = np.linspace(0.0, 1.0, 1001)

    def __init__(self, points: Floats, values: Floats) -> None:
        self.points, self.values = points, values
        self._function: Callable[[float], float] | None = None

    @classmethod
    def of(cls, function: Callable[[float], float], check: Check) -> "Table":
        """Tabulate `function`, whose every value must pass `check`."""

        def value_at(remaining: float) -> float:
            value = function(remaining)
            return float(checked(f"The schedule's value at progress {remaining:g}", value, check))

        table = cls(cls.GRID, cls.GRID)
        table._function = value_at
        table.cover(cls.GRID)
        return table

    def cover(self, remaining: Floats) -> None:
        """Be exact at these points, if the function is still at hand."""
        if self._function is not None:
            points = np.union1d(self.GRID, remaining)
            values = [self._function(point) for point in points[::-1].tolist()]
            self.points, self.values = points, np.array(values[::-1])

    def at(self, remaining: Floats) -> Floats:
        return np.interp(remaining, self.points, self.values)


def scheduled(low: float = -np.inf, high: float = np.inf, *, above: bool = False) -> Check:
    """A number, or a schedule: a function, a `Linear`, its fields, or `"lin_0.001"`."""
    constant = number(low, high, above=above)
    passing = number(low, high)  # a schedule may end on the bound

    def check(value: Any) -> float | Schedule:
        value = _read_linear(value)
        if isinstance(value, Linear):
            passing(value.start)
            passing(value.end)
        if isinstance(value, Schedule):
            return value
        if callable(value):
            return Table.of(value, passing)
        try:
            return float(constant(value))
        except Expected as expected:
            raise Expected(f"{expected}, or a schedule") from None

    return check


class Tunable(Settings):
    """Settings that users subclass: a plain field that is annotated `float` takes a schedule."""

    @classmethod
    def _check_of(cls, field: dataclasses.Field[Any]) -> Check:
        if "check" not in field.metadata and field.type in (float, "float"):
            return scheduled()
        return super()._check_of(field)


def _read_linear(value: Any) -> Any:
    try:
        if isinstance(value, str) and value.startswith("lin_"):
            return Linear(float(value.removeprefix("lin_")))
        return Linear(**value) if isinstance(value, Mapping) else value
    except SettingError:
        raise
    except (TypeError, ValueError):
        raise Expected('a schedule such as "lin_0.001" or {start: 0.001, end: 0}') from None
