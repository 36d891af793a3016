"""Sinks that show the log: a progress bar, TensorBoard and Weights & Biases."""

import contextlib
import datetime
import importlib
import io
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import SettingError
from rollwright.logging import events, media
from rollwright.logging.logger import STEP_KEY, Sink, charted
from rollwright.storage import manifests
from rollwright.storage.atomic import PathLike, WriteError, append, patiently, writing

_RETURNS = {"rollout/ep_rew_mean": "return", "rollout/ep_clipped_rew_mean": "clipped return"}
_HEADLINES = (*_RETURNS, "rollout/success_rate", "eval/mean_reward", "eval/mean_clipped_reward")
_SECONDS_BETWEEN_LINES = 2.0


def _pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )


class ProgressBar(Sink):
    """Steps, speed, time left and returns: a live bar in a terminal, plain lines elsewhere."""

    kind = "stdout"

    def open(self, state: Any) -> None:
        import rich.console  # noqa: PLC0415 - slow to import, and most agents show no bar

        self._headlines: dict[str, Any] = {}
        self._ticks: list[tuple[float, int]] = []
        self._line, self._phase, self._printed_at = "", "", -math.inf
        self._bar = None
        console = rich.console.Console()
        if console.is_terminal or console.is_jupyter:
            import rich.progress  # noqa: PLC0415

            columns = (rich.progress.BarColumn(12), "{task.description}")
            self._bar = rich.progress.Progress(*columns, console=console, refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=None)
            self._bar.start()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._headlines |= {key: values[key] for key in _HEADLINES if key in values}

    def in_phase(self, name: str) -> None:
        if name != self._phase:
            if self._line:
                self._print_line()
            self._phase, self._ticks = name, []

    def tick(self, step: int, total: int) -> None:
        now, total = time.monotonic(), max(step, total)  # the last rollout may pass the total
        # Speed is measured from the first tick, which comes after compilation.
        self._ticks[1:] = [(now, step)]
        first_time, first_step = self._ticks[0]
        status = f"{self._phase} {step:,}/{total:,}".lstrip()
        if step > first_step and now > first_time:
            speed = (step - first_step) / (now - first_time)
            left = datetime.timedelta(seconds=round((total - step) / speed))
            status += f"  {speed:,.0f} steps/s  {left} left"
        if self._bar is not None:
            for key in _RETURNS.keys() & self._headlines:
                status += f"  {_RETURNS[key]} {self._headlines[key]:,.1f}"
            self._bar.update(self._task, completed=step, total=total, description=status)
            return
        self._line = f"{status}  {_pairs(self._headlines)}".rstrip()
        if now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print_line()
            self._printed_at = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._line:
            self._print_line()

    def _print_line(self) -> None:
        print(self._line, flush=True)
        self._line = ""


EVENTS = "events.out.tfevents."
"""How the name of a file of events begins."""


class TensorBoard(Sink):
    """Writes each row's numbers, text and media to a new file of events in `folder`.

    A resumed run cuts its file back to the length at the checkpoint, and so repeats no step.
    """

    kind = "tensorboard"

    def __init__(self, folder: PathLike) -> None:
        self._folder = self._path = Path(folder)
        self._size, self._waiting = 0, bytearray()
        self._is_closed = False

    def open(self, state: Any) -> None:
        self._is_closed = False
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            known = {path.name: path for path in self._folder.glob(f"{EVENTS}*")}
            path = known.get(state["name"]) if state else None
            if path is not None and path.stat().st_size >= manifests.count(state["size"], "size"):
                patiently(lambda: os.truncate(path, state["size"]))
                self._path, self._size = path, state["size"]
            else:
                self._begin_file()
        if state:
            self._waiting = bytearray.fromhex(state.get("waiting", ""))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        _, step, values = charted(step, values)
        self._add(events.event(step, values))

    def write_media(self, step: int, values: Mapping[str, Any]) -> None:
        self._add(events.event(step, values))

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        with contextlib.suppress(WriteError):  # the state keeps the events, and `tick` complains
            self._flush()
        return {"name": self._path.name, "size": self._size, "waiting": self._waiting.hex()}

    def close(self) -> None:
        self._is_closed = True
        self._flush()

    def _add(self, content: bytes) -> None:
        """Once a run is over, no tick will flush it."""
        self._waiting += content
        if self._is_closed:
            self._flush()

    def _begin_file(self) -> None:
        """TensorBoard reads a folder's files in the order of their names."""
        self._path = self._folder / f"{EVENTS}{time.time():.6f}.{os.urandom(4).hex()}"
        append(self._path, first := events.beginning())
        self._size = len(first)

    def _flush(self) -> None:
        if self._waiting and self._size:  # or else there is no file yet
            append(self._path, bytes(self._waiting))
            self._size += len(self._waiting)
            self._waiting.clear()


def numbered_folder(parent: PathLike, name: str, *, fresh: bool) -> Path:
    """SB3's `name_1`, `name_2`, ...: the next one if `fresh`, or else the latest."""
    matches = (
        re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name) for path in Path(parent).glob("*")
    )
    latest = max((int(match[1]) for match in matches if match), default=0)
    return Path(parent) / f"{name}_{max(latest + fresh, 1)}"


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
        self._log(axis, step, {key: value for key, value in values.items() if value is not None})

    def write_media(self, step: int, values: Mapping[str, Any]) -> None:
        wandb, row = importlib.import_module("wandb"), {}  # the user's run comes from it
        for key, value in values.items():
            if isinstance(value, media.HParam):
                self._run.config.update(media.hyperparameters(value), allow_val_change=True)
            elif isinstance(value, media.Video):
                row[key] = wandb.Video(io.BytesIO(media.encoded(value)[1]), format="gif")
            elif not isinstance(value, np.ndarray):
                row[key] = wandb.Image(media.encoded(value)[0])
            elif (numbers := media.finite(value)).size:
                row[key] = wandb.Histogram(numbers)
        self._log(STEP_KEY, step, row)

    def _log(self, axis: str, step: int, row: Mapping[str, Any]) -> None:
        for key in sorted(row.keys() - self._defined):  # one by one: the run may have others
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        if row:
            self._run.log({axis: step, **row})
