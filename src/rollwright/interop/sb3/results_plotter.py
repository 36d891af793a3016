"""The names of SB3's `common.results_plotter`, and `load_results`: curves from Monitor files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.host.monitor import get_monitor_files
from rollwright.errors import SettingError, StorageError, spell_checked, unknown
from rollwright.interop.sb3.frames import data_frame, import_pandas
from rollwright.logging.reading import EPISODE_COLUMNS, Monitor, read_log
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike

__all__ = [
    "EPISODES_WINDOW",
    "POSSIBLE_X_AXES",
    "X_EPISODES",
    "X_TIMESTEPS",
    "X_WALLTIME",
    "LoadMonitorResultsError",
    "get_monitor_files",
    "load_results",
    "plot_curves",
    "plot_results",
    "rolling_window",
    "ts2xy",
    "window_func",
]

X_TIMESTEPS, X_EPISODES, X_WALLTIME = "timesteps", "episodes", "walltime_hrs"
POSSIBLE_X_AXES = [X_TIMESTEPS, X_EPISODES, X_WALLTIME]
EPISODES_WINDOW = 100
"""The episodes in each point of a smoothed curve."""


class LoadMonitorResultsError(StorageError):
    """A folder has no Monitor files."""


def load_results(path: PathLike) -> Any:
    """The episodes of a folder's Monitor files in order of time, as a pandas DataFrame.

    The columns are `index` (within the file), `r`, `l`, `t` (seconds since the first file began),
    and any that the files add.
    """
    pandas = import_pandas()
    if not (files := get_monitor_files(path)):
        raise LoadMonitorResultsError(
            f"{path} has no file whose name ends in monitor.csv. Give the folder that you gave to "
            "Monitor, or to make_vec_env as monitor_dir."
        )
    logs = [read_log(Path(file)) for file in files]
    monitors = [Monitor.of(log) for log in logs]
    starts = np.array([monitor.began for monitor in monitors])
    delays, frames = np.nan_to_num(starts - np.fmin.reduce(starts)), []
    for log, monitor, delay in zip(logs, monitors, delays, strict=True):
        returns, lengths, seconds = monitor.episodes
        frame = pandas.DataFrame({"r": returns, "l": lengths.astype(int), "t": seconds + delay})
        if len(log.names) > len(EPISODE_COLUMNS):
            frame = frame.join(data_frame(log, without=[*map(log.find, EPISODE_COLUMNS)]))
        frames.append(frame)
    filled = [frame for frame in frames if len(frame)] or frames[:1]
    return pandas.concat(filled).sort_values("t", kind="stable").reset_index()


def ts2xy(data_frame: Any, x_axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's place along one of `POSSIBLE_X_AXES`, and its return."""
    returns = np.array(data_frame["r"])
    if x_axis == X_TIMESTEPS:
        return np.cumsum(np.asarray(data_frame["l"])), returns
    if x_axis == X_EPISODES:
        return np.arange(len(returns)), returns
    if x_axis == X_WALLTIME:
        return np.asarray(data_frame["t"]) / 3600, returns
    raise SettingError(unknown("x_axis", x_axis, POSSIBLE_X_AXES))


def rolling_window(array: Any, window: int) -> np.ndarray:
    """Every run of `window` values along the last axis. A shorter array has none."""
    array, window = np.asarray(array), checked("window", window, checks.count())
    if window > array.shape[-1]:
        return np.empty((*array.shape[:-1], 0, window), array.dtype)
    return np.lib.stride_tricks.sliding_window_view(array, window, axis=-1)


def window_func(
    var_1: Any, var_2: Any, window: int, func: Callable[..., Any]
) -> tuple[np.ndarray, np.ndarray]:
    """`var_1` at the end of each window, and a function such as `np.mean` of `var_2` over it."""
    windows = rolling_window(var_2, window)
    return var_1[windows.shape[-1] - 1 :], func(windows, axis=-1)


@spell_checked
def plot_curves(
    xy_list: Sequence[tuple[Any, Any]],
    x_axis: str,
    title: str,
    figsize: tuple[float, float] = (8, 2),
) -> None:
    """Draw each run's returns and their moving mean, in pyplot's figure of this title."""
    from matplotlib import pyplot  # noqa: PLC0415 - slow to import

    if not any(len(x) for x, _ in xy_list):
        raise SettingError("There is nothing to plot: no episode has finished within those steps.")
    figure = pyplot.figure(title, figsize=figsize)
    axes = figure.gca()
    for x, y in xy_list:
        colour = f"C{len(axes.collections)}"
        axes.scatter(x, y, s=2, color=colour, alpha=0.4 if len(x) >= EPISODES_WINDOW else 1)
        if len(x) >= EPISODES_WINDOW:
            axes.plot(*window_func(x, y, EPISODES_WINDOW, np.mean), color=colour)
    axes.set(title=title, xlabel=x_axis, ylabel="Episode Rewards")
    axes.set_xlim(0, max(np.max(x, initial=0) for x, _ in xy_list) or None)
    figure.tight_layout()


@spell_checked
def plot_results(
    dirs: Sequence[PathLike],
    num_timesteps: int | None,
    x_axis: str,
    task_name: str,
    figsize: tuple[float, float] = (8, 2),
) -> None:
    """`plot_curves` for the Monitor files of some folders, up to `num_timesteps` in each."""
    frames = map(load_results, [dirs] if isinstance(dirs, str | os.PathLike) else dirs)
    last = np.inf if num_timesteps is None else num_timesteps
    curves = [ts2xy(frame[frame["l"].cumsum() <= last], x_axis) for frame in frames]
    plot_curves(curves, x_axis, task_name, figsize)
