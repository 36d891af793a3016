"""From paths to runs: run folders, SB3's logs, and folders that hold either at any depth."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rollwright.errors import RollwrightError, StorageError
from rollwright.experiments import yaml_files
from rollwright.experiments.reports import curves
from rollwright.experiments.reports.curves import Curve, Monitor, from_monitors, from_progress
from rollwright.experiments.run_folder import RunFolder
from rollwright.storage import text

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
            prefix, kind = file.stem, _MONITOR if curves.is_monitor(file) else _PROGRESS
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
        monitors = [Monitor.read(file) for file in files]
    except StorageError as error:
        run.remark = str(error)
    run.env, run.monitors = next((each.env for each in monitors if each.env), None), len(monitors)
    if _PROGRESS in logs:
        run.reading(functools.partial(from_progress, logs[_PROGRESS], metric))
    is_evaluated = _EVALUATIONS in logs and (metric in curves.EVALUATED or run.only_evaluations)
    if is_evaluated and not run.curve:
        run.reading(functools.partial(curves.from_evaluations, logs[_EVALUATIONS], metric))
    if run.curve:
        yield dataclasses.replace(run, remark="")
    elif not monitors:
        yield run
    elif not curves.ran_together(monitors):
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
