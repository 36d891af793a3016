"""From paths to runs: run folders, SB3's logs, and folders that hold either at any depth."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollwright.errors import RollwrightError, StorageError
from rollwright.experiments.run_folder import RunFolder
from rollwright.logging.logger import STEP_KEY
from rollwright.logging.reading import Monitor, read_log, require_ordinary, unbroken, usable
from rollwright.settings.schedules import Floats
from rollwright.storage import text, yaml_files, zips

TRAINING_RETURN, EVALUATION_RETURN = "rollout/ep_rew_mean", "eval/mean_reward"
EVALUATED = {
    EVALUATION_RETURN: "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
"""The log keys that an `evaluations.npz` gives too, with their arrays."""
_MONITORED = {TRAINING_RETURN: 0, "rollout/ep_len_mean": 1}
"""The log keys that a monitor's episodes give too, with their columns."""
_SECONDS_KEY = "time/time_elapsed"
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


def is_monitor(path: Path) -> bool:
    """By its content, for a file whose name does not tell."""
    return read_log(path).find(STEP_KEY) is None


def from_progress(path: Path, metric: str) -> Curve:
    """A column of the log."""
    log = read_log(path)
    clock = [] if log.find(_SECONDS_KEY) is None else [_SECONDS_KEY]
    return _curve(path, metric, *usable(log.named(STEP_KEY, metric, *clock)))


def from_evaluations(path: Path, metric: str) -> Curve:
    """The mean over each evaluation's episodes. The file has no clock."""
    require_ordinary(path)
    arrays = zips.read_npz(path)
    steps, episodes = arrays.get("timesteps"), arrays.get(EVALUATED.get(metric, ""))
    if steps is None or episodes is None or not episodes.size:
        raise StorageError(f"{path} holds no {metric}.")
    is_numbers = {steps.dtype.kind, episodes.dtype.kind} <= set("biuf")
    if not is_numbers or steps.shape != episodes.shape[:1] or not steps.ndim:
        raise StorageError(f"{path} must hold a row of {EVALUATED[metric]} for each of timesteps.")
    padded = np.ma.masked_invalid(usable(episodes.astype(float)))  # NaN ends a shorter row
    means = padded.reshape(len(steps), -1).mean(1).filled(np.nan)
    return _curve(path, metric, usable(steps.astype(float)), means)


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
        clock = unbroken(times[0][timed])
        seconds = np.interp(steps, steps[timed], clock)  # evaluations' rows may have none
        seconds[timed] = clock
    rows = np.flatnonzero(np.isfinite(steps + values))
    if not len(rows):
        raise StorageError(f"{path} holds no {metric} yet.")
    rows = rows[np.append(np.diff(steps[rows]) > 0, True)]
    return Curve(steps[rows], seconds[rows], values[rows])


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


_KINDS = _MONITOR, _PROGRESS, _EVALUATIONS = "monitor.csv", "progress.csv", "evaluations.npz"


@dataclasses.dataclass
class Run:
    """One training run. Without a curve, `remark` says why."""

    path: Path
    name: str = ""
    """What it was called on the command line, as in NAME=PATH."""
    env: str | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Empty for bare logs."""
    saved: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that RL Zoo saved beside a bare log."""
    status: str = "finished"
    """Or unfinished, or failed."""
    monitors: int = 0
    only_evaluations: bool = False
    curve: Curve | None = None
    remark: str = ""

    def reading(self, read: Callable[[], Curve]) -> "Run":
        """With its curve. One unusable log should not stop a report on the others."""
        try:
            self.curve = read()
        except StorageError as error:
            self.remark = f"{self.remark} {error}".strip()
        return self


def find_runs(arguments: Sequence[str], metric: str, notes: list[str]) -> list[Run]:
    """Each run once, however many arguments lead to it."""
    places: dict[Path, tuple[Path, str, set[Path]]] = {}
    for argument in arguments:
        name, path = _named(argument)
        found = list(_folders(path, set())) if path.is_dir() else [_beside(path)]
        if not found:
            raise StorageError(f"{path} holds no run folder, {', '.join(_KINDS)}.")
        for folder, logs in found:
            places.setdefault(folder.resolve(), (folder, name, set()))[2].update(logs)
    runs = []
    for folder, name, files in places.values():
        try:
            config = _config_in(folder)
            own = _own(RunFolder(folder), config, metric) if config else None
            found_runs = [own] if own else list(_bare(folder, sorted(files), metric, notes))
        except RollwrightError as error:
            notes.append(f"{folder} is left out. {error}")
            continue
        runs += [dataclasses.replace(run, name=name) for run in found_runs]
    return runs


def _named(argument: str) -> tuple[str, Path]:
    """PATH, or NAME=PATH. Both may hold an equals sign, as a sweep's folders do."""
    cuts = [-1, *(index for index, letter in enumerate(argument) if letter == "=")]
    for cut in (cut for cut in cuts if argument[cut + 1 :]):
        if os.path.exists(path := os.path.expanduser(argument[cut + 1 :])):  # noqa: PTH110, PTH111 - these never raise
            return argument[: max(cut, 0)], Path(path)
    raise StorageError(f"There is no such file or folder: {argument}")


def _kind(file: Path) -> str | None:
    """By its name, in any letter case."""
    return next((kind for kind in _KINDS if file.name.lower().endswith(kind)), None)


def _beside(file: Path) -> tuple[Path, list[Path]]:
    if file.suffix.lower() not in (".csv", ".tsv", ".txt", ".npz"):
        raise StorageError(f"{file} is not a run: give a folder, a CSV log or an {_EVALUATIONS}.")
    return file.parent, [file]


def _folders(folder: Path, visited: set[Path]) -> Iterator[tuple[Path, list[Path]]]:
    if folder.resolve() in visited:  # links may go in circles
        return
    visited.add(folder.resolve())
    try:
        # Given a folder that does not exist yet, SB3 writes to .monitor.csv in it.
        entries = sorted(e for e in folder.iterdir() if e.name[0] != "." or e.name[1:] == _MONITOR)
    except OSError as error:
        raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None
    logs = list(filter(_kind, entries))
    below = [found for inner in filter(Path.is_dir, entries) for found in _folders(inner, visited)]
    kinds = [_kind(log) for _, inner_logs in below for log in inner_logs]
    if (
        logs
        and _EVALUATIONS not in map(_kind, logs)
        and len(below) == 1
        and kinds == [_EVALUATIONS]
    ):
        logs += below.pop()[1]  # EvalCallback is often given a folder of its own
    if logs or _is_waiting(folder):
        yield folder, logs
    yield from below


def _is_waiting(folder: Path) -> bool:
    """Whether this is a run folder without a log, such as one that failed at once."""
    try:
        return bool(_config_in(folder))
    except RollwrightError:
        return False


def _config_in(folder: Path) -> dict[str, Any]:
    """Read without checks, so that runs of other versions can be compared. Others' are ignored."""
    path = RunFolder(folder).config
    config = yaml_files.read(path) if path.is_file() else None
    is_ours = isinstance(config, dict) and config.keys() >= {"algorithm", "env", "steps", "seed"}
    return dict(config) if is_ours and config else {}


def _own(folder: RunFolder, config: dict[str, Any], metric: str) -> Run:
    run = Run(folder.path, env=str(config["env"]), config=config)
    if not folder.model.exists():
        run.status = "failed" if folder.error.is_file() else "unfinished"
    if run.status == "failed":
        reason = text.read(folder.error, text.LARGEST_TABLE)
        run.remark = reason.strip().rpartition("\n")[2][:300]
    if folder.progress.exists():
        return run.reading(functools.partial(from_progress, folder.progress, metric))
    run.remark = run.remark or "It has no log yet."
    return run


def _bare(folder: Path, files: list[Path], metric: str, notes: list[str]) -> Iterator[Run]:
    """`N.monitor.csv` are one vector's copies. Any other prefix names a run of its own."""
    vectors: dict[str, list[Path]] = {}
    logs: dict[str, dict[str, Path]] = {}
    for file in files:
        if kind := _kind(file):
            prefix = file.name[: -len(kind)].rstrip("._-")
        elif file.suffix.lower() == ".npz":
            prefix, kind = file.stem, _EVALUATIONS
        else:
            prefix, kind = file.stem, _MONITOR if is_monitor(file) else _PROGRESS
        if kind == _MONITOR:
            vectors.setdefault("" if prefix.isdigit() else prefix, []).append(file)
        else:
            logs.setdefault(prefix, {})[kind] = file
    if len(vectors) == 1 and list(logs) == [""]:
        vectors = {"": next(iter(vectors.values()))}
    env, saved = _saved_by_zoo(folder)
    for prefix in {**logs, **vectors}:
        own = logs.get(prefix, {}), vectors.get(prefix, [])
        for run in _logged(folder / prefix, *own, metric, notes):
            yield dataclasses.replace(run, env=run.env or env, saved=saved)


def _saved_by_zoo(folder: Path) -> tuple[str | None, dict[str, Any]]:
    """The environment and the settings, from the folder that RL Zoo names after the former."""
    for path in sorted(folder.glob("*/args.yml")):
        with contextlib.suppress(RollwrightError):  # the logs are of use without them
            arguments, settings = map(yaml_files.read, (path, path.with_name("config.yml")))
            if isinstance(arguments, dict) and isinstance(settings, dict) and "env" in arguments:
                changes = arguments.get("env_kwargs") or settings.get("env_kwargs") or {}
                return str(arguments["env"]), {**settings, "env_kwargs": changes}
    return None, {}


def _logged(
    path: Path, logs: dict[str, Path], files: list[Path], metric: str, notes: list[str]
) -> Iterator[Run]:
    """The run with the first of its logs that is usable, or else with these monitor files."""
    monitors, run = [], Run(path, only_evaluations=not files and _PROGRESS not in logs)
    try:
        monitors = [Monitor.of(read_log(file)) for file in files]
    except StorageError as error:
        run.remark = str(error)
    run.env, run.monitors = next((each.env for each in monitors if each.env), None), len(monitors)
    if _PROGRESS in logs:
        run.reading(functools.partial(from_progress, logs[_PROGRESS], metric))
    is_evaluated = _EVALUATIONS in logs and (metric in EVALUATED or run.only_evaluations)
    if is_evaluated and not run.curve:
        run.reading(functools.partial(from_evaluations, logs[_EVALUATIONS], metric))
    if run.curve:
        yield dataclasses.replace(run, remark="")
    elif not monitors:
        yield run
    elif not ran_together(monitors):
        notes.append(
            f"The monitor files in {files[0].parent} did not run together, so each is a run."
        )
        for file, each in zip(files, monitors, strict=True):
            own = file.parent / file.name[: -len(_MONITOR)].rstrip(".")
            alone = Run(own, env=each.env, monitors=1)
            yield alone.reading(functools.partial(from_monitors, [each], metric))
    else:
        if "NoFrameskip" in str(run.env):
            notes.append(
                f"The monitor files in {files[0].parent} count frames, and not the agent's steps."
            )
        yield run.reading(functools.partial(from_monitors, monitors, metric))
