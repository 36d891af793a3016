"""Sinks that show the log: the console, a progress bar, TensorBoard and Weights & Biases.

tensorboardX cannot reopen a file, and imports PyTorch wherever that is installed, which takes as
long as a small run. So the few protobuf fields of a scalar event are written here.
"""

import contextlib
import datetime
import functools
import math
import os
import re
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from rollwright.errors import SettingError
from rollwright.logging.logger import Sink, charted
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


class Console(Sink):
    """Prints every row as one line: `verbose=1`."""

    kind = "stdout"

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        print(_pairs(values), flush=True)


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

# Field numbers with their wire types: of Event, of its Summary, and of that one's Value.
_WALL_TIME, _STEP, _VERSION, _SUMMARY = b"\x09", b"\x10", b"\x1a", b"\x2a"
_VALUE = b"\x0a"
_TAG, _NUMBER = b"\x0a", b"\x15"


class TensorBoard(Sink):
    """Writes each row's numbers as one event, to a new file in `folder`.

    A resumed run cuts its file back to the length at the checkpoint, and so repeats no step.
    """

    kind = "tensorboard"

    def __init__(self, folder: PathLike) -> None:
        self._folder = self._path = Path(folder)
        self._size, self._waiting = 0, bytearray()

    def open(self, state: Any) -> None:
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
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        with np.errstate(over="ignore"):
            packed = np.array([*numbers.values()], "<f4").tobytes()
        summary = b"".join(_label(key) + packed[4 * i : 4 * i + 4] for i, key in enumerate(numbers))
        self._waiting += _record(_STEP + _varint(int(step)) + _nested(_SUMMARY, summary))

    def tick(self, step: int, total: int) -> None:
        self._flush()

    def state(self) -> Any:
        with contextlib.suppress(WriteError):  # the state keeps the events, and `tick` complains
            self._flush()
        return {"name": self._path.name, "size": self._size, "waiting": self._waiting.hex()}

    def close(self) -> None:
        self._flush()

    def _begin_file(self) -> None:
        """TensorBoard reads a folder's files in the order of their names."""
        self._path = self._folder / f"{EVENTS}{time.time():.6f}.{os.urandom(4).hex()}"
        append(self._path, first := _record(_nested(_VERSION, b"brain.Event:2")))
        self._size = len(first)

    def _flush(self) -> None:
        if self._waiting:
            append(self._path, bytes(self._waiting))
            self._size += len(self._waiting)
            self._waiting.clear()


def _record(fields: bytes) -> bytes:
    """One TFRecord: a length and an event, each with its masked checksum."""
    event, record = _WALL_TIME + struct.pack("<d", time.time()) + fields, b""
    for piece in (struct.pack("<Q", len(event)), event):
        crc = google_crc32c.value(piece)
        record += piece + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
    return record


@functools.lru_cache(1024)
def _label(key: str) -> bytes:
    """A Value, except for the four bytes of its number."""
    return _nested(_VALUE, _nested(_TAG, key.encode()) + _NUMBER + bytes(4))[:-4]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _nested(field: bytes, content: bytes) -> bytes:
    return field + _varint(len(content)) + content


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
        row = {key: value for key, value in values.items() if value is not None}
        for key in sorted(row.keys() - self._defined):  # one by one: the run may have others
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        self._run.log({axis: step, **row})
