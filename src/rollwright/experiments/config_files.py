"""Reading files of settings, with the line of each, so that an error can name it."""

import contextlib
import copy
import filecmp
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError
from rollwright.experiments import trust
from rollwright.interop import zoo
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import yaml_files
from rollwright.storage.yaml_files import Keyed

START = "start.zip"
"""In a run folder: a copy of the agent that it fine-tunes."""
_OF_A_RUN_FOLDER = (
    "progress.csv",
    "model.zip",
    "best.zip",
    "checkpoints",
    "seeds.yaml",
    "args.yml",
)
"""A config beside one of these may be a stranger's, and so needs trust. The last is RL Zoo's."""


class ConfigFile:
    """Our own flat list of settings, this environment's row in one of RL Zoo's files, or the
    `config.yml` or `args.yml` that Zoo saved. `changes` replace keys of Zoo's."""

    _command_line: "ConfigFile | None" = None

    def __init__(self, path: Path, env: str, changes: Mapping[str, Any] | None = None) -> None:
        if path.suffix == ".py":
            raise SettingError(
                f"{path} is code, which a config file never runs. Write its settings in YAML, with "
                "module:object for each class."
            )
        self.path, document = path, yaml_files.read(path)
        if not isinstance(document, Keyed):
            problem = "is empty. It " * (document is None)
            raise SettingError(f"{path} {problem}must hold lines such as `learning_rate: 1e-3`.")
        has_rows = zoo.has_rows(document)
        self.values: Keyed = zoo.row_for(env, document, path) if has_rows else document
        self.values = with_underscores(self.values, path)
        self.is_zoo = has_rows or "n_timesteps" in self.values
        if zoo.is_command_line(self.values):
            self._lay_over_saved_config(env, changes)
        elif self.is_zoo:
            self.values.update(changes or {})
            self.values.lines = {
                k: v for k, v in self.values.lines.items() if k not in (changes or ())
            }
            self.values = zoo.translated(self.values, env, self.blaming)
        if any(path.with_name(name).exists() for name in _OF_A_RUN_FOLDER):
            trust.require(self.values, path)

    def require(self, name: str, wanted: Sequence[str], form: Callable[[str], str]) -> None:
        """Take out the file's algorithm or environment, which must be the command's."""
        if name == "algorithm" and self._command_line is not None:
            self._command_line.require("algo", wanted, form)
        with self.blaming(name):
            if form(str(found := self.values.pop(name, wanted[0]))) not in map(form, wanted):
                raise SettingError(f"{name} is {found}, but the command says {wanted[0]}.")

    def keep_start(self) -> None:
        """A run's config starts from the agent that the run did, even if that file has changed."""
        kept, source = self.path.with_name(START), self.values.get("start_from")
        if not (self.path.name == "config.yaml" and kept.is_file() and isinstance(source, str)):
            return
        if not (Path(source).is_file() and filecmp.cmp(source, kept, shallow=False)):
            warnings.warn(
                f"{source} is not the agent that {kept.parent} started from. Using {kept} instead.",
                stacklevel=1,
            )
            self.values["start_from"] = str(kept)

    def _lay_over_saved_config(self, env: str, typed: Mapping[str, Any] | None) -> None:
        self.require("env", [env], lambda name: re.sub(r"^.*:|-v\d+$", "", name))  # of any version
        changes = zoo.from_command_line(self.values, self.blaming)
        beside = self.path.with_name("config.yml")
        if not beside.is_file() or beside.samefile(self.path):
            raise SettingError(
                f"{self.path} is RL Zoo's command line, and needs its config.yml beside it."
            )
        config, self._command_line = ConfigFile(beside, env, typed), copy.copy(self)
        self.path, self.values, self.is_zoo = beside, config.values, True
        if "env_kwargs" in changes:
            with self.blaming("env_kwargs"):
                saved = checked("env_kwargs", self.values.get("env_kwargs"), checks.keywords)
            changes["env_kwargs"] = saved | changes["env_kwargs"]
        self.values.update(changes)

    @contextlib.contextmanager
    def blaming(
        self, name: str | None = None, *, apart_from: Collection[str] = ()
    ) -> Iterator[None]:
        """Put the file and line before an error about the setting `name`, or about any of them.

        Among several keys, the line is that of the one which the error names first.
        """
        try:
            yield
        except SettingError as error:
            suspects = self.values if name is None else self.values.get(name)
            mentions = [
                (found.start(), line)
                for word, line in _lines(suspects, apart_from)
                if word and word in str(error)
                if (found := re.search(rf"\b{re.escape(word)}(?!\w)", str(error)))
            ]
            line = min(mentions)[1] if mentions else self.values.lines.get(name)
            if line is None:
                raise
            raise SettingError(f"{self.path}, line {line}: {error}") from None


def _lines(value: Any, apart_from: Collection[str] = ()) -> Iterator[tuple[str, int]]:
    """Each name, and each value that is text, with its line."""
    for key, item in value.items() if isinstance(value, Keyed) else ():
        if key not in apart_from and key in value.lines:
            yield key, value.lines[key]
            yield from [(item, value.lines[key])] if isinstance(item, str) else _lines(item)


def with_underscores(values: Mapping[Any, Any], path: Path | None = None, depth: int = 3) -> Keyed:
    """Settings with any dashes in their names respelt, down to `policy_kwargs`' own keywords."""
    result, lines = Keyed(), getattr(values, "lines", {})
    for key, value in values.items():
        name, line = str(key).replace("-", "_"), lines.get(str(key))
        if name in result:
            where = f"{path}, line {line}: " if path and line else ""
            raise SettingError(f"{where}{name} is given twice.")
        if isinstance(value, Mapping) and depth > 1:
            # What an environment's arguments hold is data, in which a dash may be meant.
            value = with_underscores(value, path, 1 if name == "env_kwargs" else depth - 1)  # noqa: PLW2901
        result[name] = value
        if line is not None:
            result.lines[name] = line
    return result


def read_saved(path: Path) -> Keyed:
    """A run's `config.yaml` as plain data."""
    values = yaml_files.read(path)
    if not isinstance(values, Keyed) or not all(
        isinstance(values.get(name), str) for name in ("algorithm", "env")
    ):
        raise SettingError(f"{path} must name an algorithm and an env.")
    return values
