"""Hyperparameters that change with the remaining progress, which falls from 1 to 0."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.errors import SettingError
from rollwright.settings.checks import number
from rollwright.settings.declaration import Check, Expected, Settings, checked, setting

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

    Training reads the table, so a loaded run gets the very same values. While the function is at
    hand, it is asked again for each entry that is read, so a change to it takes effect. The table
    also covers an even grid, which serves a loaded agent on a new horizon.
    """

    GRID = np.linspace(0.0, 1.0, 1001)

    def __init__(self, points: Floats, values: Floats) -> None:
        self.points, self._values = points, values
        self._source: tuple[Callable[[float], float], Check] | None = None

    @classmethod
    def of(cls, function: Callable[[float], float], check: Check) -> "Table":
        """Tabulate `function`, whose every value must pass `check`."""
        try:
            function(1.0)
        except TypeError as error:
            raise Expected(f"a function of the remaining progress alone ({error})") from error
        table = cls(cls.GRID, cls.GRID)
        table._source = function, check
        table.cover(cls.GRID)
        return table

    @property
    def function(self) -> Callable[[float], float] | None:
        """The user's, while it is at hand."""
        return None if self._source is None else self._source[0]

    @property
    def values(self) -> Floats:
        """At the `points`."""
        self._ask_again(np.arange(len(self.points)))
        return self._values

    def cover(self, remaining: Floats) -> None:
        """Be exact at these points, if the function is still at hand."""
        if self._source is None:
            return
        self.points = np.union1d(self.GRID, remaining)
        self._values = np.full(len(self.points), np.nan)
        first = self.values.copy()
        self._ask_again(np.linspace(0, len(first) - 1, 11).astype(int))
        if not np.array_equal(first, self._values):
            function = self._source[0]
            raise SettingError(
                f"The schedule {getattr(function, '__qualname__', type(function).__name__)} gives "
                "other values when it is asked again, so it counts its calls or draws random "
                "numbers. Make it a function of the remaining progress, or assign the "
                "hyperparameter from a callback, as in `self.model.learning_rate = 1e-4`."
            )

    def at(self, remaining: Floats) -> Floats:
        if self._source is not None:
            above = self.points.searchsorted(remaining).clip(max=len(self.points) - 1)
            below = (above - (self.points[above] > remaining)).clip(min=0)
            self._ask_again(np.union1d(above, below))
        return np.interp(remaining, self.points, self._values)

    def _ask_again(self, entries: NDArray[Any]) -> None:
        if self._source is None:
            return
        (function, check), entries = self._source, entries[::-1]  # in the order of training
        known = zip(
            entries, self.points[entries].tolist(), self._values[entries].tolist(), strict=True
        )
        for entry, point, earlier in known:
            if not isinstance(value := function(point), float) or value != earlier:
                name = f"The schedule's value at progress {point:g}"
                self._values[entry] = checked(name, value, check)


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
    """Settings that users subclass: a plain field that is annotated `float` takes a schedule.

    A plain value under an inherited field's name is its new default, and is checked as before.
    Keys that are given in `policy_kwargs` go over those of such a default.
    """

    def __init_subclass__(cls) -> None:
        for name in {name for base in cls.__bases__ for name in _fields_of(base)}:
            holders = [base for base in cls.__mro__ if name in vars(base) or _declares(base, name)]
            if name in vars(holders[0]) and not _declares(holders[0], name):
                cls._take_default(name, vars(holders[0])[name], holders)
        super().__init_subclass__()

    @classmethod
    def _take_default(cls, name: str, default: Any, holders: list[type]) -> None:
        field = next(_fields_of(base)[name] for base in holders if _declares(base, name))
        annotations = inspect.get_annotations(cls)
        if isinstance(default, dataclasses.Field) or (name in annotations and not field.metadata):
            return  # a declaration of its own
        if inspect.isfunction(default) and default.__code__.co_varnames[:1] == ("self",):
            raise SettingError(f"{name} is a setting, so {cls.__name__} cannot have such a method.")
        inherited = cls._check_of(field)
        is_float = annotations.get(name) in (float, "float") and field.type is float

        def check(value: Any) -> Any:
            if name == "policy_kwargs" and all(isinstance(x, Mapping) for x in (default, value)):
                value = {**default, **value}
            is_schedule = is_float and callable(_read_linear(value))
            return scheduled()(value) if is_schedule else inherited(value)

        setattr(cls, name, setting(default, check, field.metadata.get("summary", "")))
        cls.__annotations__ = {**annotations, name: field.type}

    @classmethod
    def _check_of(cls, field: dataclasses.Field[Any]) -> Check:
        if "check" not in field.metadata and field.type in (float, "float"):
            return scheduled()
        return super()._check_of(field)


def _fields_of(kind: type) -> dict[str, dataclasses.Field[Any]]:
    is_finished = issubclass(kind, Settings) and "__dataclass_fields__" in vars(kind)
    return {field.name: field for field in dataclasses.fields(kind)} if is_finished else {}


def _declares(kind: type, name: str) -> bool:
    return name in inspect.get_annotations(kind) and name in _fields_of(kind)


def _read_linear(value: Any) -> Any:
    try:
        if isinstance(value, str) and value.startswith("lin_"):
            return Linear(float(value.removeprefix("lin_")))
        return Linear(**value) if isinstance(value, Mapping) else value
    except SettingError:
        raise
    except (TypeError, ValueError):
        raise Expected('a schedule such as "lin_0.001" or {start: 0.001, end: 0}') from None
