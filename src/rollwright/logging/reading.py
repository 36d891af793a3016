"""Reading CSV logs, ours and SB3's, however a spreadsheet has saved them since."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollwright.errors import StorageError
from rollwright.settings.schedules import Floats
from rollwright.storage import tables

EPISODE_COLUMNS = ("r", "l", "t")
_USUAL_NAME = re.compile(r"[rlt]|(time|rollout|eval|train)/.+")
_LARGEST = 1e100  # sums of more could overflow, and no axis can show them


def read_log(path: Path) -> tables.Table:
    """A CSV log, without any row that its run is still writing."""
    require_ordinary(path)
    lines = tables.read_lines(path)
    log = tables.parse(path, lines, _USUAL_NAME.fullmatch)
    is_cut = log.names and lines[-1].count(log.separator) < len(log.names) - 1
    return dataclasses.replace(log, lines=log.lines[:-1]) if is_cut else log


def require_ordinary(path: Path) -> None:
    if path.exists() and not path.is_file():  # reading a pipe would wait for ever
        raise StorageError(f"{path} is not an ordinary file.")


def usable(numbers: Floats) -> Floats:
    return np.where(abs(numbers) < _LARGEST, numbers, np.nan)


def unbroken(seconds: Floats) -> Floats:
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
    def of(cls, log: tables.Table) -> "Monitor":
        """The episodes in a file, on one clock however often it was appended to."""
        if not log.names and log.width >= len(EPISODE_COLUMNS):  # it appended to a new file
            names = [*EPISODE_COLUMNS, *[""] * (log.width - len(EPISODE_COLUMNS))]
            log = dataclasses.replace(log, names=names)
        episodes = usable(log.named(*EPISODE_COLUMNS))
        # The first line was JSON, until a spreadsheet cut it into cells and quoted them.
        top = "\n".join(log.lines[: log.start])
        env = re.search(r'env_id"+: *"+([^"]+)', top)
        start = re.search(r't_start"+: *(\d{1,18}([.,]\d+)?)', top)
        lacking = ~np.isfinite(episodes).all(0) | (episodes[1] < 1) | (episodes[1] % 1 > 0)
        for index in np.flatnonzero(lacking):
            problem = "this episode lacks a finite return, a whole length or a time"
            raise log.error(log.rows[index].line, problem)
        if (np.diff(episodes[2]) < 0).sum() > 1 + episodes.shape[1] / 4:  # too often for restarts
            raise StorageError(f"The episodes in {log.path} are not in order of time.")
        if episodes.size:
            episodes[2] = unbroken(episodes[2])
        began = float(start[1].replace(",", ".")) if start else np.nan
        return cls(env[1] if env and env[1] != "None" else None, began, episodes)

    @property
    def ended(self) -> float:
        """When its last episode did; never, if it has none."""
        return self.began + (self.episodes[2, -1] if self.episodes.size else np.inf)
