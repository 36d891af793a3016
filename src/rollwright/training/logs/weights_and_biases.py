"""The Weights & Biases sink."""

from collections.abc import Mapping
from typing import Any

from rollwright.errors import SettingError
from rollwright.training.logs.logger import charted
from rollwright.training.logs.sink import Sink


class WeightsAndBiases(Sink):
    """Sends each row to a run that the user starts, with `wandb.init()`, and finishes.

    Steps go as a value that the charts are drawn along. The run's own `step=` would drop every
    row after a count that goes back, as on a resume or a second `learn`.
    """

    kind = "wandb"

    def __init__(self, run: Any) -> None:
        if not all(callable(getattr(run, name, None)) for name in ("log", "define_metric")):
            raise SettingError(f"run must be what wandb.init() returns, got {run!r:.60}.")
        self._run = run
        self._defined: set[str] = set()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        axis, step, values = charted(step, values)
        row = {key: value for key, value in values.items() if value is not None}
        for key in sorted(row.keys() - self._defined):  # one by one: the run may have others
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        self._run.log({axis: step, **row})
