"""The log's rows, and the interface of the sinks that they go to."""

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.errors import SettingError

if TYPE_CHECKING:
    from rollwright.transition import Episode


class Sink(abc.ABC):
    """Receives the log. Subclass it, write `write`, and pass it to `learn(sinks=[...])`."""

    kind = "custom"
    """The name under which `logger.record(..., exclude=)` skips this sink."""

    def open(self, state: Any) -> None:  # noqa: B027 - optional
        """Training starts. On a resume, `state` is what `state()` gave; otherwise it is None."""

    @abc.abstractmethod
    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Take one row: numbers and text under SB3's keys, as of `step` total steps."""

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:  # noqa: B027 - optional
        """Take the training episodes that have just finished.

        Each has `step`, `env` (its index), `reward` (the raw return), `length` and `info`.
        """

    def tick(self, step: int, total: int) -> None:  # noqa: B027 - optional
        """Called about once a second or more, with or without a row: the moment to flush."""

    def in_phase(self, name: str) -> None:  # noqa: B027 - optional
        """Ticks now count the gradient steps of this phase of pretraining; or with "", steps."""

    def state(self) -> Any:
        """Plain data for a checkpoint: enough to take back what is written after it."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Training has ended, in whatever way."""


STEP_KEY = "time/total_timesteps"
PRETRAINING_KEY = "time/pretraining_steps"
"""Tells apart the rows from before the first step."""


def charted(step: int, values: Mapping[str, Any]) -> tuple[str, int, dict[str, Any]]:
    """For dashboards: the key that a row is charted along, its place there, and its values."""
    rest = {key: values[key] for key in values if key not in (STEP_KEY, PRETRAINING_KEY)}
    if PRETRAINING_KEY not in values:
        return STEP_KEY, step, rest
    # Their axis counts gradient steps, so keep their charts apart.
    apart = {key.replace("eval/", "offline_eval/"): value for key, value in rest.items()}
    return PRETRAINING_KEY, values[PRETRAINING_KEY], apart


class Logger:
    """`model.logger`. As in SB3, it has `record`, `record_mean`, `dump` and `name_to_value`."""

    def __init__(self) -> None:
        self.sinks: list[Sink] = []
        self.name_to_value: dict[str, Any] = {}
        """The values of the next row."""
        self._counts: collections.Counter[str] = collections.Counter()
        self._excluded: dict[str, Sequence[str]] = {}
        self._row_is_due = False
        self._phase = ""

    def record(self, key: str, value: Any, exclude: str | Sequence[str] | None = None) -> None:
        """Set a value in the next row. `exclude` names sinks by `kind`, such as "stdout"."""
        if hasattr(value, "shape") and np.size(value) == 1:
            value = value.item()
        if not (value is None or isinstance(value, int | float | str)):
            raise SettingError(f"Only numbers and text can be logged, but {key} is {value!r:.60}.")
        self.name_to_value[key] = value
        if exclude:
            self._excluded[key] = [exclude] if isinstance(exclude, str) else list(exclude)

    def record_mean(self, key: str, value: Any, exclude: str | Sequence[str] | None = None) -> None:
        """Log the mean of the values recorded under this key since the last row."""
        self._counts[key] += 1
        mean = self.name_to_value.get(key, 0.0)
        self.record(key, mean + (value - mean) / self._counts[key], exclude)

    def record_row(self, values: Mapping[str, Any]) -> None:
        """Set values, and have the row written once everything at this step has had its say."""
        self.name_to_value.update(values)
        self._row_is_due = True

    def dump(self, step: int = 0) -> None:
        """Write the row now, as that of `step` total steps."""
        row = {STEP_KEY: step, **dict(sorted(self.name_to_value.items()))}
        excluded, is_empty = self._excluded, not self.name_to_value
        self.name_to_value, self._excluded, self._row_is_due = {}, {}, False
        self._counts.clear()
        for sink in () if is_empty else self.sinks:
            own = dict(row)
            for key, kinds in excluded.items():
                if sink.kind in kinds:
                    own.pop(key, None)
            sink.write(step, own)

    def settle(self, step: int) -> None:
        """Write the row, if one is due."""
        if self._row_is_due:
            self.dump(step)

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:
        for sink in self.sinks if episodes else ():
            sink.write_episodes(episodes)

    def tick(self, step: int, total: int, phase: str = "") -> None:
        earlier, self._phase = self._phase, phase
        for sink in self.sinks:
            if phase or earlier:
                sink.in_phase(phase)
            sink.tick(step, total)

    def state(self) -> dict[str, Any]:
        """The row that is not yet written."""
        return {
            "values": self.name_to_value,
            "counts": self._counts,
            "excluded": self._excluded,
            "due": self._row_is_due,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.name_to_value = dict(state["values"])
        self._excluded = dict(state["excluded"])
        self._counts = collections.Counter(state["counts"])
        self._row_is_due = bool(state["due"])
