"""From paths to runs: run folders, SB3's logs, and folders that hold either at any depth."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rollwright.errors import RollwrightError, StorageError
from rollwright.experiments import yaml_files
from rollwright.experiments.reports.curves import Curve, Monitor, from_monitors, from_progress
from rollwright.experiments.run_folder import RunFolder
from rollwright.storage import text

_MONITOR, _PROGRESS = "monitor.csv", "progress.csv"


@dataclasses.dataclass
class Run:
    """One training run. Without a curve, `remark` says why."""

    path: Path
    name: str = ""
    """What it was called on the command line, as in NAME=PATH."""
    env: str | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Empty for bare logs."""
    status: str = "finished"
    """Or unfinished, or failed."""
    monitors: int = 0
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
    places: dict[Path, tuple[Path, str, set[str]]] = {}
    for argument in arguments:
        name, path = _named(argument)
        found = list(_folders(path, set())) if path.is_dir() else [_beside(path)]
        if not found:
            raise StorageError(f"{path} holds no run folder, {_PROGRESS} or {_MONITOR}.")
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


def _beside(file: Path) -> tuple[Path, list[str]]:
    if not file.name.endswith((_MONITOR, _PROGRESS)):
        raise StorageError(f"{file} is not a run: give a folder, a {_PROGRESS} or a {_MONITOR}.")
    return file.parent, [file.name]


def _folders(folder: Path, visited: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    if folder.resolve() in visited:  # links may go in circles
        return
    visited.add(folder.resolve())
    try:
        # Given a folder that does not exist yet, SB3 writes to .monitor.csv in it.
        entries = sorted(e for e in folder.iterdir() if e.name[0] != "." or e.name[1:] == _MONITOR)
    except OSError as error:
        raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None
    logs = [entry.name for entry in entries if entry.name.endswith((_MONITOR, _PROGRESS))]
    if logs or _is_waiting(folder):
        yield folder, logs
    for inner in filter(Path.is_dir, entries):
        yield from _folders(inner, visited)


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
        reason = text.read(folder.error, text.LARGEST_TABLE, errors="replace")
        run.remark = reason.strip().rpartition("\n")[2][:300]
    if folder.progress.exists():
        return run.reading(functools.partial(from_progress, folder.progress, metric))
    run.remark = run.remark or "It has no log yet."
    return run


def _bare(folder: Path, files: list[str], metric: str, notes: list[str]) -> Iterator[Run]:
    """`N.monitor.csv` are one vector's copies. Any other prefix names a run of its own."""
    vectors: dict[str, list[Path]] = {}
    logs: dict[str, Path] = {}
    for file in files:
        prefix = file.removesuffix(_MONITOR).removesuffix(_PROGRESS).rstrip("._-")
        if file.endswith(_PROGRESS):
            logs[prefix] = folder / file
        else:
            vectors.setdefault("" if prefix.isdigit() else prefix, []).append(folder / file)
    if len(vectors) == 1 and list(logs) == [""]:
        vectors = {"": next(iter(vectors.values()))}
    for prefix in {**logs, **vectors}:
        yield from _logged(
            folder / prefix, logs.get(prefix), vectors.get(prefix, []), metric, notes
        )


def _logged(
    path: Path, log: Path | None, files: list[Path], metric: str, notes: list[str]
) -> Iterator[Run]:
    """The run with this `progress.csv` if that is usable, or else with these monitor files."""
    monitors, run = [], Run(path)
    try:
        monitors = [Monitor.read(file) for file in files]
    except StorageError as error:
        run.remark = str(error)
    run.env, run.monitors = monitors[0].env if monitors else None, len(monitors)
    if log is not None and run.reading(functools.partial(from_progress, log, metric)).curve:
        yield dataclasses.replace(run, remark="")
    elif not monitors:
        yield run
    elif max(each.began for each in monitors) > min(each.ended for each in monitors):
        notes.append(
            f"The monitor files in {files[0].parent} did not run together, so each is a run."
        )
        for file, each in zip(files, monitors, strict=True):
            own = file.parent / file.name.removesuffix(_MONITOR).rstrip(".")
            alone = Run(own, env=each.env, monitors=1)
            yield alone.reading(functools.partial(from_monitors, [each], metric))
    else:
        if "NoFrameskip" in str(run.env):
            notes.append(
                f"The monitor files in {files[0].parent} count frames, and not the agent's steps."
            )
        yield run.reading(functools.partial(from_monitors, monitors, metric))
