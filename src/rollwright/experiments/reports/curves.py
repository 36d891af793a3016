"""One run's learning curve, from a `progress.csv` or from SB3's monitor files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollwright.errors import StorageError
from rollwright.experiments.reports.columns import Log
from rollwright.settings.schedules import Floats
from rollwright.training.logs.logger import STEP_KEY

_SECONDS_KEY = "time/time_elapsed"
_MONITORED = {"rollout/ep_rew_mean": 0, "rollout/ep_len_mean": 1}
"""The log keys that a monitor's episodes give too, with their columns."""
_WINDOW = 100  # episodes in a logged mean, unless a run sets its own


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


def from_progress(path: Path, metric: str) -> Curve:
    """A column of the log. Where rows share a step, as offline ones do, the last one counts."""
    log = Log(path)
    clock = [_SECONDS_KEY] if _SECONDS_KEY in log.names else []
    steps, values, *times = log.columns(STEP_KEY, metric, *clock)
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
    episodes: Floats
    """Rows of returns, lengths, and seconds since it began."""

    @classmethod
    def read(cls, path: Path) -> "Monitor":
        """The episodes in a file, on one clock however often it was appended to."""
        log = Log(path)
        episodes = log.columns("r", "l", "t")
        try:
            header = json.loads(log.comments[0].strip(" ,")[1:]) if log.comments else {}
            env, began = str(header.get("env_id")), float(header.get("t_start", 0))
            if not abs(began) < 2**63:
                raise ValueError(began)
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
            raise StorageError(f"{path}, line 1: this is not a Monitor's header.") from None
        for index in np.flatnonzero(~np.isfinite(episodes).all(0) | (episodes[1] < 1)):
            raise StorageError(
                f"{path}: episode {index + 1} lacks a finite return, length or time."
            )
        if (np.diff(episodes[2]) < 0).sum() > 1 + episodes.shape[1] / 4:  # too often for restarts
            raise StorageError(f"The episodes in {path} are not in order of time.")
        if episodes.size:
            episodes[2] = _unbroken(episodes[2])
        return cls(None if env == "None" else env, began, episodes)

    @property
    def ended(self) -> float:
        """When its last episode did; never, if it has none."""
        return self.began + (self.episodes[2, -1] if self.episodes.size else np.inf)


def from_monitors(monitors: Sequence[Monitor], metric: str) -> Curve:
    """What SB3 would have logged after each episode of a vector of environments.

    They step together, so an episode that ends at a copy's step k ends at the run's k × copies.
    """
    if metric not in _MONITORED:
        raise StorageError(f"Monitor files hold no {metric}; a progress.csv may.")
    began = min(monitor.began for monitor in monitors)
    steps = np.concatenate([np.cumsum(each.episodes[1]) * len(monitors) for each in monitors])
    seconds = np.concatenate([each.episodes[2] + (each.began - began) for each in monitors])
    values = np.concatenate([each.episodes[_MONITORED[metric]] for each in monitors])
    if not len(steps):
        raise StorageError("No episode has finished yet.")
    order = np.argsort(steps, kind="stable")
    totals, counts = np.append(0, np.cumsum(values[order])), np.arange(1, len(steps) + 1)
    means = (totals[1:] - totals[np.maximum(counts - _WINDOW, 0)]) / np.minimum(counts, _WINDOW)
    last = np.append(np.diff(steps[order]) > 0, True)
    return Curve(steps[order][last], np.maximum.accumulate(seconds[order])[last], means[last])
