"""One run's learning curve, from a `progress.csv`, monitor files or an `evaluations.npz`."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollwright.errors import StorageError
from rollwright.settings.schedules import Floats
from rollwright.storage import npz, tables
from rollwright.training.logs.logger import STEP_KEY

TRAINING_RETURN, EVALUATION_RETURN = "rollout/ep_rew_mean", "eval/mean_reward"
EVALUATED = {
    EVALUATION_RETURN: "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
"""The log keys that an `evaluations.npz` gives too, with their arrays."""
_MONITORED = {TRAINING_RETURN: 0, "rollout/ep_len_mean": 1}
"""The log keys that a monitor's episodes give too, with their columns."""
_EPISODE_COLUMNS = ("r", "l", "t")
_USUAL_NAME = re.compile(r"[rlt]|(time|rollout|eval|train)/.+")
_SECONDS_KEY = "time/time_elapsed"
_WINDOW = 100  # episodes in a logged mean, unless a run sets its own
_LARGEST = 1e100  # sums of more could overflow, and no axis can show them


class Curve(NamedTuple):
    """Values in order of their steps. `seconds` is NaN if the log has no clock."""

    steps: Floats
    seconds: Floats
    values: Floats

    def until(self, step: float) -> "Curve":
        """The part up to this step, ending between two points if need be."""
        if step >= self.steps[-1]:
            return self
        before = self.steps < step
        return Curve(*(np.append(row[before], np.interp(step, self.steps, row)) for row in self))


def read_log(path: Path) -> tables.Table:
    """A CSV log, without any row that its run is still writing."""
    _require_ordinary(path)
    lines = tables.read_lines(path)
    log = tables.parse(path, lines, _USUAL_NAME.fullmatch)
    is_cut = log.names and lines[-1].count(log.separator) < len(log.names) - 1
    return dataclasses.replace(log, lines=log.lines[:-1]) if is_cut else log


def _require_ordinary(path: Path) -> None:
    if path.exists() and not path.is_file():  # reading a pipe would wait for ever
        raise StorageError(f"{path} is not an ordinary file.")


def _usable(numbers: Floats) -> Floats:
    return np.where(abs(numbers) < _LARGEST, numbers, np.nan)


def is_monitor(path: Path) -> bool:
    """By its content, for a file whose name does not tell."""
    return read_log(path).find(STEP_KEY) is None


def from_progress(path: Path, metric: str) -> Curve:
    """A column of the log."""
    log = read_log(path)
    clock = [] if log.find(_SECONDS_KEY) is None else [_SECONDS_KEY]
    return _curve(path, metric, *_usable(log.named(STEP_KEY, metric, *clock)))


def from_evaluations(path: Path, metric: str) -> Curve:
    """The mean over each evaluation's episodes. The file has no clock."""
    _require_ordinary(path)
    arrays = npz.read(path)
    steps, episodes = arrays.get("timesteps"), arrays.get(EVALUATED.get(metric, ""))
    if steps is None or episodes is None or not episodes.size:
        raise StorageError(f"{path} holds no {metric}.")
    is_numbers = {steps.dtype.kind, episodes.dtype.kind} <= set("biuf")
    if not is_numbers or steps.shape != episodes.shape[:1] or not steps.ndim:
        raise StorageError(f"{path} must hold a row of {EVALUATED[metric]} for each of timesteps.")
    padded = np.ma.masked_invalid(_usable(episodes.astype(float)))  # NaN ends a shorter row
    means = padded.reshape(len(steps), -1).mean(1).filled(np.nan)
    return _curve(path, metric, _usable(steps.astype(float)), means)


def _curve(path: Path, metric: str, steps: Floats, values: Floats, *times: Floats) -> Curve:
    """Where rows share a step, as offline ones do, the last one counts."""
    if (steps % 1 > 0).any():  # as when 2.048 has its thousands grouped
        raise StorageError(f"In {path} the steps are not whole numbers.")
    if (np.diff(steps[np.isfinite(steps)]) < 0).any():
        raise StorageError(
            f"In {path} the steps go back, as when learn() is called again without "
            "reset_num_timesteps=False."
        )
    seconds = np.full_like(steps, np.nan)
    if times and (timed := np.isfinite(steps + times[0])).any():
        unbroken = _unbroken(times[0][timed])
        seconds = np.interp(steps, steps[timed], unbroken)  # evaluations' rows may have none
        seconds[timed] = unbroken
    rows = np.flatnonzero(np.isfinite(steps + values))
    if not len(rows):
        raise StorageError(f"{path} holds no {metric} yet.")
    rows = rows[np.append(np.diff(steps[rows]) > 0, True)]
    return Curve(steps[rows], seconds[rows], values[rows])


def _unbroken(seconds: Floats) -> Floats:
    """SB3's clocks start again with each `learn`, or each process that appends."""
    restarts = np.where(np.diff(seconds) < 0, seconds[:-1], 0)
    return seconds + np.append(0, np.cumsum(restarts))


class Monitor(NamedTuple):
    """One file of SB3's `Monitor` or `VecMonitor`."""

    env: str | None
    began: float
    """NaN if the file does not say."""
    episodes: Floats
    """Rows of returns, lengths, and seconds since it began."""

    @classmethod
    def read(cls, path: Path) -> "Monitor":
        """The episodes in a file, on one clock however often it was appended to."""
        log = read_log(path)
        if not log.names and log.width >= len(_EPISODE_COLUMNS):  # it appended to a new file
            names = [*_EPISODE_COLUMNS, *[""] * (log.width - len(_EPISODE_COLUMNS))]
            log = dataclasses.replace(log, names=names)
        episodes = _usable(log.named(*_EPISODE_COLUMNS))
        # The first line was JSON, until a spreadsheet cut it into cells and quoted them.
        top = "\n".join(log.lines[: log.start])
        env = re.search(r'env_id"+: *"+([^"]+)', top)
        start = re.search(r't_start"+: *(\d{1,18}([.,]\d+)?)', top)
        lacking = ~np.isfinite(episodes).all(0) | (episodes[1] < 1) | (episodes[1] % 1 > 0)
        for index in np.flatnonzero(lacking):
            problem = "this episode lacks a finite return, a whole length or a time"
            raise log.error(log.rows[index].line, problem)
        if (np.diff(episodes[2]) < 0).sum() > 1 + episodes.shape[1] / 4:  # too often for restarts
            raise StorageError(f"The episodes in {path} are not in order of time.")
        if episodes.size:
            episodes[2] = _unbroken(episodes[2])
        began = float(start[1].replace(",", ".")) if start else np.nan
        return cls(env[1] if env and env[1] != "None" else None, began, episodes)

    @property
    def ended(self) -> float:
        """When its last episode did; never, if it has none."""
        return self.began + (self.episodes[2, -1] if self.episodes.size else np.inf)


def ran_together(monitors: Sequence[Monitor]) -> bool:
    """Whether none began after another had ended."""
    dated = [each for each in monitors if np.isfinite(each.began)]
    return not dated or max(each.began for each in dated) <= min(each.ended for each in dated)


def from_monitors(monitors: Sequence[Monitor], metric: str) -> Curve:
    """What SB3 would have logged after each episode of a vector of environments.

    They step together, so an episode that ends at a copy's step k ends at the run's k × copies.
    """
    if metric not in _MONITORED:
        raise StorageError(f"Monitor files hold no {metric}; a progress.csv may.")
    starts = np.array([monitor.began for monitor in monitors])
    delays = np.nan_to_num(starts - np.fmin.reduce(starts))
    steps = np.concatenate([np.cumsum(each.episodes[1]) * len(monitors) for each in monitors])
    seconds = np.concatenate([m.episodes[2] + d for m, d in zip(monitors, delays, strict=True)])
    values = np.concatenate([each.episodes[_MONITORED[metric]] for each in monitors])
    if not len(steps):
        raise StorageError("No episode has finished yet.")
    order = np.argsort(steps, kind="stable")
    totals, counts = np.append(0, np.cumsum(values[order])), np.arange(1, len(steps) + 1)
    means = (totals[1:] - totals[np.maximum(counts - _WINDOW, 0)]) / np.minimum(counts, _WINDOW)
    last = np.append(np.diff(steps[order]) > 0, True)
    return Curve(steps[order][last], np.maximum.accumulate(seconds[order])[last], means[last])
