"""A variant is one algorithm in one environment at one point of the grid. Its runs are seeds."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.config_files import read_saved
from rollwright.experiments.presets import KEYWORD_DICTIONARIES
from rollwright.experiments.references import Code, as_data, is_reference, with_code
from rollwright.experiments.run_folder import SEEDS, RunFolder
from rollwright.logging.logger import STEP_KEY
from rollwright.logging.reading import read_log
from rollwright.settings import checks
from rollwright.settings.declaration import Check, checked
from rollwright.storage.atomic import write_file
from rollwright.storage.yaml_files import as_meant

MOST_RUNS = 10_000
_LONGEST_NAME = 120


class Entry(NamedTuple):
    """A value, and the file and line that it is on."""

    value: Any
    where: str

    def error(self, problem: object) -> SettingError:
        return SettingError(f"{self.where}: {problem}")

    def checked(self, name: str, check: Check) -> Any:
        """Its value in normal form."""
        try:
            return checked(name, as_meant(self.value, check), check)
        except SettingError as error:
            raise self.error(error) from None


def entries_of(
    parent: Entry, title: str, path: Path, spellings: Mapping[str, str] = {}
) -> dict[str, Entry]:
    """Those of a dictionary, with underscores for the dashes in its keys."""
    if not isinstance(parent.value, Mapping):
        raise parent.error(f"{title} must hold lines of `name: value`, got {parent.value!r:.60}.")
    entries = {}
    for key, value in parent.value.items():
        line, name = getattr(parent.value, "lines", {}).get(str(key)), str(key).replace("-", "_")
        entry = Entry(value, parent.where if line is None else f"{path}, line {line}")
        if (name := spellings.get(name, name)) in entries:
            raise entry.error(f"{name} is given twice.")
        entries[name] = entry
    return entries


@dataclasses.dataclass(frozen=True)
class Variant:
    """The names of `settings` may reach into dictionaries, as `policy_kwargs.net_arch` does."""

    name: str
    algorithm: Entry
    env: Entry
    settings: dict[str, Entry]

    def config(self, more: Mapping[str, Entry] = {}) -> Config:
        """With more settings. An error names the line without which it would not occur."""
        settings = self.settings | dict(more)
        try:
            return self._resolve(settings)
        except SettingError as error:
            for name in reversed(settings):
                others = {other: settings[other] for other in settings if other != name}
                if self._problem(others) != str(error):
                    raise settings[name].error(f"{error}{self._context(name)}") from None
            raise self.algorithm.error(error) from None

    def _context(self, name: str) -> str:
        is_own = name in ("config", "preset")
        return "" if is_own else f" (For {self.algorithm.value} on {self.env.value}.)"

    def _problem(self, settings: Mapping[str, Entry]) -> str | None:
        try:
            self._resolve(settings)
        except SettingError as error:
            return str(error)
        return None

    def _resolve(self, settings: Mapping[str, Entry]) -> Config:
        """Dotted names change what the other sources have settled on.

        Keywords go in with the flags, since they can decide which preset applies.
        """
        flags: dict[str, Any] = {}
        changes = []
        for name in sorted(settings, key=lambda name: name.count(".")):
            path = name.split(".")
            if len(path) <= (2 if path[0] in KEYWORD_DICTIONARIES else 1):
                flags = _with(flags, path, settings[name].value)
            else:
                changes.append((path, settings[name].value))
        file, preset = flags.pop("config", None), flags.pop("preset", None)
        config = Config.resolve(self.algorithm.value, self.env.value, flags, file, preset)
        if not changes:
            return config
        values = config.plain(keep_code=True)
        for (name, *path), value in changes:
            values[name] = _with(_spelt_out(values.get(name)), path, value)
        return Config.resolve(config.algorithm, config.env, values, preset="none")


def _spelt_out(value: Any) -> Any:
    """As in `objective: kl` and `normalize: true`, which are short for dictionaries."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Code):
        value = value[0]
    if isinstance(value, str | Code):
        return {"name": value}
    return {} if isinstance(value, bool) else value


def _with(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    if not isinstance(values, Mapping | None):
        raise SettingError(f"{path[0]} cannot be set within {values!r}, which is no dictionary.")
    values = dict(values or {})
    return values | {path[0]: _with(values.get(path[0]), path[1:], value)}


# The names of runs


def seeded(folder: str, config: Config, seeds: Sequence[int]) -> dict[str, Config]:
    """A run for each seed, by the path of its folder."""
    return {Path(folder, f"seed-{seed}").as_posix(): config.replace(seed=seed) for seed in seeds}


def label(point: Mapping[str, Entry]) -> str:
    """A point of the grid as a folder's name, whatever the order of the file's lines."""
    return folder_name(",".join(f"{name}={_text(point[name].value)}" for name in sorted(point)))


def _text(value: Any) -> str:
    value = labelled(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 1e5 and 100000 are one value
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return "x".join(map(str, value))
    if is_reference(value):
        return str(value).replace(":", ".")
    return value if isinstance(value, str) else json.dumps(value, default=str)


def labelled(value: Any) -> Any:
    """Plain data, with a name in the place of each object that was given in Python."""
    if isinstance(value, Mapping):
        return {name: labelled(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(labelled, value)]
    if isinstance(value, str | int | float | None):
        return value
    code = value if isinstance(value, Code) else with_code(value, is_class=True)
    if not isinstance(code, Code):
        return as_data(code, keep_code=True)
    return {"name": code.label, **labelled(code.arguments)} if code.arguments else code.label


def folder_name(text: str) -> str:
    """One that any system allows. A digest tells apart those that had to be changed."""
    safe = re.sub(r"[^\w.,=+-]+", "-", text, flags=re.ASCII).strip("-.")[:_LONGEST_NAME]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


# Their scores


def score_key(config: Config) -> str:
    """In the log: the evaluation's mean return, or its mean of `best_by`."""
    name = config.run.best_by or "reward"
    return "eval/success_rate" if name == "is_success" else f"eval/mean_{name}"


def logged_scores(folder: RunFolder, config: Config) -> list[tuple[int, float]]:
    """The step count and the score of each evaluation."""
    key = score_key(config)
    try:
        log = read_log(folder.progress)
        steps, scores = log.named(STEP_KEY, key)
    except StorageError:
        return []
    rows = zip(np.nan_to_num(steps), scores, log.column(log.find(key) or 0), strict=True)
    return [(int(step), float(score)) for step, score, text in rows if text]  # NaN is a score


def final_score(folder: RunFolder, config: Config) -> float | None:
    """That of the last evaluation, if there was one."""
    return scores[-1][1] if (scores := logged_scores(folder, config)) else None


# The runs of `train --seeds`


def plan_seeds(root: Path, config: Config, count: int) -> dict[str, Config]:
    """The runs of `train --seeds`, by name. One file records them, before any has a folder."""
    runs = _seeds(config, count, "--seeds")
    for folder in (RunFolder(root / name) for name in sorted(_begun_in(root))):
        seed = read_saved(folder.config).get("seed")
        folder.require_same(runs.get(folder.path.name) or config.replace(seed=seed), "the call")
    write_file(root / SEEDS, f"{config.to_yaml()}seeds: {len(runs)}\n".encode())
    return runs


def seeds_in(root: Path, code: Mapping[str, Any] | None = None) -> dict[str, Config]:
    """Those that were planned there, and any others that have a folder."""
    runs = {}
    if (path := root / SEEDS).is_file():
        values = read_saved(path)
        count = values.pop("seeds", None)
        runs = _seeds(Config.from_saved(values, path, code), count, f"{path}: seeds")
    for name in _begun_in(root):
        config = Config.load(RunFolder(root / name).config, code)
        if name not in runs or config.described() != runs[name].described():
            runs[name] = config  # those that agree keep the same objects, and so train together
    return {name: runs[name] for name in sorted(runs, key=lambda name: (len(name), name))}


def _begun_in(root: Path) -> set[str]:
    return {path.name for path in root.glob("seed-*") if RunFolder(path).is_begun}


def _seeds(config: Config, count: Any, name: str) -> dict[str, Config]:
    first, count = config.settings["seed"] or 0, checked(name, count, checks.count())
    if count > MOST_RUNS:
        raise SettingError(f"{name} must be at most {MOST_RUNS:,}, got {count:,}.")
    return seeded("", config, range(first, first + count))
