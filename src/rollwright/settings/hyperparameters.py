"""Settings' numbers, apart from their structure, so that changing one compiles nothing."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollwright.settings.declaration import Settings
from rollwright.settings.schedules import Floats, Schedule, Table

T = TypeVar("T")


class Static(Generic[T]):
    """Holds any value, and equals another whose `contents` (by default the value) are equal."""

    surveyed: Any = None
    """Where a user's code lies within the value, once `compilation.survey` has looked."""

    def __init__(self, value: T, contents: Any = None) -> None:
        self.value = value
        self.contents = value if contents is None else contents  # keeps ids from being reused
        self._fingerprint = _fingerprint(self.contents)
        self._hash = hash(self._fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return self._hash


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple((name, _fingerprint(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_fingerprint, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


S = TypeVar("S", bound=Settings)

Fixed = Annotated[float, "fixed"]
"""A number that is built into the networks, and so cannot be assigned later."""
Adjustable = Annotated[int, "adjustable"]
"""A count that may be assigned later, as any float may."""

# The first columns of a row say where its rollout stands in the run.
PROGRESS = 0
WARM_UP = 1
"""Steps of warm-up left at the rollout's start."""
STORED = 2
"""Rows of the rollout that the replay holds already."""
IDLE = 3
"""Steps left without gradient steps, which outlast the warm-up while a replay is refilled."""
_RESERVED = 4


@dataclasses.dataclass(frozen=True)
class _Slot:
    column: int


class Hyperparameters(Generic[S]):
    """Every float and schedule of some settings, as the columns of a table with a row per update.

    The host fills the table in double precision from exact step counts, so compiled code knows
    nothing of horizons.
    """

    def __init__(self, settings: S) -> None:
        self._columns: list[float | Schedule] = []
        self.structure = self.include(settings)

    def include(self, value: T) -> Static[T]:
        """Give the numbers of more settings the next columns, and return their structure."""
        template = _mapped(value, self._take)
        return Static(template, _contents(template))

    def _take(self, value: Any) -> Any:
        if not isinstance(value, float | Schedule):
            return value
        self._columns.append(value)
        return _Slot(_RESERVED + len(self._columns) - 1)

    @property
    def tables(self) -> list[Table]:
        """The schedules that were Python functions."""
        return [column for column in self._columns if isinstance(column, Table)]

    def at(self, remaining: Floats) -> NDArray[np.float32]:
        """One row for each value of the remaining progress."""
        rows = np.zeros((len(remaining), _RESERVED + len(self._columns)), np.float32)
        rows[:, PROGRESS] = 1 - remaining
        for index, column in enumerate(self._columns, _RESERVED):
            rows[:, index] = column.at(remaining) if isinstance(column, Schedule) else column
        return rows

    def row(self, progress: float) -> NDArray[np.float32]:
        """The one row at which this share of training is done."""
        return self.at(np.array([1.0 - progress]))[0]


def is_adjustable(settings: Settings, name: str) -> bool:
    """Whether this is a hyperparameter that may be assigned."""
    field = settings.__dataclass_fields__.get(name)
    return field is not None and field.type in (float, "float", float | None, Adjustable)


def with_row(structure: Static[T], row: Any) -> T:
    """The settings with one row's numbers in place of their floats and schedules."""
    return _mapped(
        structure.value, lambda value: row[value.column] if isinstance(value, _Slot) else value
    )


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Settings):
        return function(value)
    result = copy.copy(value)
    vars(result).pop("_set_fields", None)  # or each choice of keywords would be traced anew
    for name, item in value.values().items():
        object.__setattr__(result, name, _mapped(item, function))
    return result


def _contents(value: Any) -> Any:
    if not isinstance(value, Settings):
        return value
    return type(value), {name: _contents(item) for name, item in value.values().items()}
