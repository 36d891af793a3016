"""The log's rows, and the interface of the sinks that they go to."""

import abc
import collections
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollwright.errors import SettingError
from rollwright.logging import key_values
from rollwright.logging.key_values import DISABLED, INFO, NOWHERE, Exclude, Excluded, Messages
from rollwright.logging.media import PLAIN, loggable, suited_to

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

    def write_media(self, step: int, values: Mapping[str, Any]) -> None:  # noqa: B027 - optional
        """Take the rest of a row: each an `Image`, `Figure`, `Video`, `HParam` or NumPy array."""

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
_PLAIN_TYPES = frozenset(PLAIN)


def charted(step: int, values: Mapping[str, Any]) -> tuple[str, int, dict[str, Any]]:
    """For dashboards: the key that a row is charted along, its place there, and its values."""
    rest = {key: values[key] for key in values if key not in (STEP_KEY, PRETRAINING_KEY)}
    if PRETRAINING_KEY not in values:
        return STEP_KEY, step, rest
    # Their axis counts gradient steps, so keep their charts apart.
    apart = {key.replace("eval/", "offline_eval/"): value for key, value in rest.items()}
    return PRETRAINING_KEY, values[PRETRAINING_KEY], apart


def deliver(sink: Sink, step: int, values: Mapping[str, Any], excluded: Excluded) -> None:
    """Give a sink what it is not excluded from."""
    row: dict[str, Any] = {STEP_KEY: step, **{key: values[key] for key in sorted(values)}}
    for key, kinds in excluded.items():
        if kinds is not NOWHERE and kinds and sink.kind in kinds and key != STEP_KEY:
            row.pop(key, None)
    rest = {}
    if not _PLAIN_TYPES.issuperset(map(type, row.values())):
        row = {key: loggable(value) for key, value in row.items()}
        rest = {key: row.pop(key) for key in list(row) if not isinstance(row[key], PLAIN)}
    if len(row) > 1 or not rest:
        sink.write(step, row)
    if rest:
        sink.write_media(step, rest)


def update_row(scalars: Mapping[str, float], n_updates: int) -> dict[str, float]:
    """An update's metrics under their keys, when it has brought the count to `n_updates`."""
    row = {name: value for name, value in scalars.items() if "/" in name}
    if scalars.get("n_updates", 1):
        row |= {f"train/{name}": value for name, value in scalars.items() if "/" not in name}
    return row | {"train/n_updates": n_updates}


class _Values(collections.ChainMap[str, Any]):
    """As in SB3, a key that is absent reads as 0."""

    def __getitem__(self, key: str) -> Any:
        return next((each[key] for each in self.maps if key in each), 0.0)


class Logger(Messages):
    """`model.logger`, which has the methods of SB3's.

    Its rows go to the sinks of the `learn` that is under way, and to its `output_formats`.
    """

    def __init__(self) -> None:
        self.sinks: list[Sink] = []
        self.is_adopted = False
        self.run_name: str | None = None
        self.last_update: tuple[Mapping[str, float], int] | None = None
        self._row: Any = key_values.Logger(None, [])
        self._row_is_due = False
        self._phase = ""
        self._behind_formats: list[Sink] = []
        self._lasting_formats: list[Any] = []
        self._expired_formats: list[Any] = []
        self._added: list[Sink] = []

    def record(self, key: str, value: Any, exclude: Exclude = None) -> None:
        """Set a value in the next row. `exclude` names sinks by `kind`, such as "stdout".

        The value may be a number or text; an `Image`, `Figure`, `Video` or `HParam`; or an array,
        for a histogram.
        """
        if not isinstance(key, str):
            raise SettingError(f"A key of the log must be text, got {key!r:.60}.")
        if self.is_adopted:
            value, exclude = suited_to(self._row, value), key_values.Logger.to_tuple(exclude)
        self._row.record(key, value, exclude)

    def record_mean(self, key: str, value: Any, exclude: Exclude = None) -> None:
        """Log the mean of the values recorded under this key since the last row."""
        self._row.record_mean(key, value, exclude and key_values.Logger.to_tuple(exclude))

    def record_row(self, values: Mapping[str, Any]) -> None:
        """Set values, and have the row written once everything at this step has had its say."""
        if self.is_adopted:
            for key, value in values.items():
                self._row.record(key, value)
        else:
            self._row.name_to_value.update(values)
        self._row_is_due = True

    def dump(self, step: int = 0) -> None:
        """Write the row now, as that of `step` total steps."""
        row, was_due, self._row_is_due = self._row, self._row_is_due, False
        if not row.name_to_value:
            return
        if was_due and row.output_formats:
            row.record(STEP_KEY, step, "tensorboard")
        if self.is_adopted:  # SB3's formats need an entry for each key
            for key in row.name_to_value:
                row.name_to_excluded.setdefault(key, NOWHERE)
        values, excluded = row.name_to_value.copy(), row.name_to_excluded.copy()
        row.dump(step)
        for sink in self.sinks if row.level != DISABLED else ():
            if sink not in self._behind_formats:
                deliver(sink, step, values, excluded)

    @property
    def name_to_value(self) -> collections.ChainMap[str, Any]:
        """The values of the next row, and the `train/` values of the latest update."""
        latest = {} if self.last_update is None else update_row(*self.last_update)
        return _Values(self._row.name_to_value, latest)

    @property
    def name_to_count(self) -> dict[str, int]:
        """How many values each of the next row's means is of."""
        return self._row.name_to_count

    @property
    def name_to_excluded(self) -> Excluded:
        """The `exclude` of each value that has been recorded for the next row."""
        return self._row.name_to_excluded

    @property
    def output_formats(self) -> list[Any]:
        """SB3's writers: the table of `verbose=1` and TensorBoard's, or those of `set_logger`."""
        return self._row.output_formats

    @output_formats.setter
    def output_formats(self, formats: list[Any]) -> None:
        self._row.output_formats = key_values.Logger(None, formats).output_formats

    @property
    def level(self) -> int:
        """What `set_level` has set."""
        return self._row.level

    @level.setter
    def level(self, level: int) -> None:
        self.set_level(level)

    @property
    def dir(self) -> str | None:
        """What `get_dir` gives."""
        return self.get_dir()

    def log(self, *args: Any, level: int = INFO) -> None:
        """Write a line to the console of `verbose=1` and to text logs, if `level` is enough."""
        self._row.log(*args, level=level)

    def set_level(self, level: int) -> None:
        """Drop the messages below this level. At 50, drop the rows too."""
        self._row.set_level(level)

    def get_dir(self) -> str | None:
        """The folder of `set_logger` or of TensorBoard; or else, as in SB3, a temporary one."""
        if self._row.dir is None and not self.is_adopted:
            self._row.dir = tempfile.mkdtemp(prefix="rollwright-")
        return self._row.get_dir()

    def close(self) -> None:
        """Close the output formats."""
        self._row.close()

    def adopt(self, logger: Any) -> None:
        """Gather rows in this logger, ours or SB3's, whose formats replace the default ones."""
        row = logger._row if isinstance(logger, Logger) else logger
        if not all(hasattr(row, name) for name in ("dump", "name_to_excluded", "output_formats")):
            raise SettingError(
                f"set_logger needs what configure() or Logger() gives, got {logger!r:.60}."
            )
        earlier, self._row, self.is_adopted = self._row, row, True
        if row is not earlier:
            self._behind_formats = []
            for key, value in earlier.name_to_value.items():
                self.record(key, value, earlier.name_to_excluded.get(key))
            row.name_to_count.update(earlier.name_to_count)

    def add_sink(self, sink: Sink) -> None:
        """Open a sink for the rest of this `learn`. Its state is not saved."""
        sink.open(None)
        self.sinks, self._added = [*self.sinks, sink], [*self._added, sink]

    # For the trainer

    @property
    def has_values(self) -> bool:
        return bool(self._row.name_to_value)

    def begin_run(self, formats: list[Any], behind: Sequence[Sink], folder: str | None) -> None:
        """Replace the last run's formats. Some sinks get their rows from `behind` the new ones."""
        if not self.is_adopted:
            kept = [each for each in self.output_formats if each not in self._expired_formats]
            self._row.output_formats, self._row.dir = [*formats, *kept], folder
            self._lasting_formats, self._behind_formats = kept, list(behind)

    def end_run(self) -> None:
        """Its formats stay until the next, for what a script logs after `learn`."""
        self._expired_formats = [f for f in self.output_formats if f not in self._lasting_formats]
        self.sinks, self._behind_formats = [], []
        while self._added:
            self._added.pop().close()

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
        """The numbers and text of the row that is not yet written."""
        row = self._row
        values = {key: loggable(value) for key, value in row.name_to_value.items()}
        values = {key: value for key, value in values.items() if isinstance(value, PLAIN)}
        excluded = {key: row.name_to_excluded.get(key) or NOWHERE for key in values}
        return {
            "values": values,
            "counts": {key: count for key, count in row.name_to_count.items() if key in values},
            "excluded": {key: list(kinds) for key, kinds in excluded.items() if kinds != NOWHERE},
            "due": self._row_is_due,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, value in state["values"].items():
            self.record(key, value, state["excluded"].get(key))
        self._row.name_to_count.update(state["counts"])
        self._row_is_due = bool(state["due"])
