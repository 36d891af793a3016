"""A learner's numbers, apart from its structure, so that changing one compiles nothing."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.learners.learner import Learner
from rollwright.settings.declaration import Settings
from rollwright.settings.schedules import Floats, Schedule, Table
from rollwright.settings.static import Static


@dataclasses.dataclass(frozen=True)
class _Slot:
    column: int


class Hyperparameters:
    """Every float and schedule of a learner, as the columns of a table with a row per update.

    Column 0 is the progress. The host fills the table in double precision from exact step
    counts, so compiled code knows nothing of horizons.
    """

    def __init__(self, learner: Learner) -> None:
        self._columns: list[float | Schedule] = []
        template = _mapped(learner, self._take)
        self.structure: Static[Learner] = Static(template, _contents(template))

    def _take(self, value: Any) -> Any:
        if not isinstance(value, float | Schedule):
            return value
        self._columns.append(value)
        return _Slot(len(self._columns))

    @property
    def tables(self) -> list[Table]:
        """The schedules that were Python functions."""
        return [column for column in self._columns if isinstance(column, Table)]

    def at(self, remaining: Floats) -> NDArray[np.float32]:
        """One row for each value of the remaining progress."""
        rows = np.empty((len(remaining), 1 + len(self._columns)), np.float32)
        rows[:, 0] = 1 - remaining
        for index, column in enumerate(self._columns, 1):
            rows[:, index] = column.at(remaining) if isinstance(column, Schedule) else column
        return rows


def is_adjustable(learner: Learner, name: str) -> bool:
    """Whether this is a hyperparameter that holds a float or a schedule, if anything."""
    field = learner.__dataclass_fields__.get(name)
    return field is not None and field.type in (float, "float", float | None)


def with_numbers(structure: Static[Learner], row: Any) -> Learner:
    """The learner with one row's numbers in place of its floats and schedules."""
    return _mapped(
        structure.value, lambda value: row[value.column] if isinstance(value, _Slot) else value
    )


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Settings):
        return function(value)
    result = copy.copy(value)
    for name, item in value.values().items():
        object.__setattr__(result, name, _mapped(item, function))
    return result


def _contents(value: Any) -> Any:
    if not isinstance(value, Settings):
        return value
    return type(value), {name: _contents(item) for name, item in value.values().items()}
