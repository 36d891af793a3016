"""What to train: flags over a config file, over a preset."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError, unknown
from rollwright.experiments import presets
from rollwright.interop import zoo
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.algorithms import ALGORITHMS, canonical
from rollwright.settings.declaration import Expected, Settings, checked, setting
from rollwright.settings.plain import to_plain
from rollwright.settings.regimes import REGIMES
from rollwright.storage import yaml_files
from rollwright.storage.yaml_files import Keyed


class ConfigFile:
    """Our own flat list of settings, this environment's row in one of RL Zoo's files, or the
    `config.yml` or `args.yml` that Zoo saved."""

    def __init__(self, path: Path, algorithm: str, env: str) -> None:
        self.path, document = path, yaml_files.read(path)
        if not isinstance(document, Keyed):
            problem = "is empty. It " * (document is None)
            raise SettingError(f"{path} {problem}must hold lines such as `learning_rate: 1e-3`.")
        has_rows = zoo.has_rows(document)
        self.values: Keyed = zoo.row_for(env, document, path) if has_rows else document
        self.values = with_underscores(self.values, path)
        self.is_zoo = has_rows or "n_timesteps" in self.values
        if zoo.is_command_line(self.values):
            self._lay_over_saved_config(algorithm, env)
            return
        self._require("algorithm", algorithm)
        self._require("env", env)
        if self.is_zoo:
            self.values = zoo.translated(self.values, env, self.blaming)

    def _require(self, name: str, wanted: str, form: Callable[[str], str] = canonical) -> None:
        with self.blaming(name):
            if form(str(found := self.values.pop(name, wanted))) != form(wanted):
                raise SettingError(f"{name} is {found}, but the command says {wanted}.")

    def _lay_over_saved_config(self, algorithm: str, env: str) -> None:
        self._require("algo", algorithm)
        self._require("env", env, lambda name: re.sub(r"^.*:|-v\d+$", "", name))  # of any version
        changes = zoo.from_command_line(self.values, self.blaming)
        beside = self.path.with_name("config.yml")
        if not beside.is_file() or beside.samefile(self.path):
            raise SettingError(
                f"{self.path} is RL Zoo's command line, and needs its config.yml beside it."
            )
        config = ConfigFile(beside, algorithm, env)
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


KEYWORD_DICTIONARIES = ("policy_kwargs", "env_kwargs")
"""The settings whose sources are merged key by key."""


def _tasks(value: Any) -> tuple[Any, ...]:
    items = [value] if isinstance(value, str) else value or ()
    if not isinstance(items, list | tuple) or not all(isinstance(i, str | Mapping) for i in items):
        raise Expected("a list of ids, or of dictionaries of env_kwargs")
    return tuple(items)


class RunSettings(Settings):
    """How long a run lasts, and what it does along the way."""

    steps: int = setting(1_000_000, checks.count(0), "steps to train for, over all environments")
    checkpoint_every: int | None = setting(
        None, checks.optional(checks.count()), "steps between checkpoints; a tenth of the run"
    )
    keep_checkpoints: int = setting(3, checks.count(), "how many of the newest checkpoints stay")
    eval_every: int | None = setting(
        None, checks.optional(checks.count(0)), "steps between evaluations; a tenth; 0 for none"
    )
    eval_episodes: int = setting(5, checks.count(), "episodes in each evaluation")
    eval_horizon: int | None = setting(
        None, checks.optional(checks.count()), "cut evaluation episodes after this many steps"
    )
    eval_video: bool = setting(False, checks.flag, "film an episode at each evaluation")
    best_by: str | None = setting(
        None, checks.optional(checks.text), "info key that chooses best.zip, in place of the return"
    )
    log_interval: int | None = setting(
        None, checks.optional(checks.count()), "updates (with replay, episodes) between log rows"
    )
    tasks: tuple[Any, ...] = setting(
        (), _tasks, "ids, or env_kwargs for ENV, that share the steps in turn: [{g: 10}, {g: 5}]"
    )
    reset_optimizer: bool = setting(False, checks.flag, "start the optimiser anew with each task")

    def validate(self) -> None:
        if self.reset_optimizer and not self.tasks:
            raise SettingError("reset_optimizer needs tasks.")
        if self.steps < len(self.tasks):
            raise SettingError("steps must be at least the number of tasks.")
        if self.tasks and (self.eval_every is not None or self.eval_video or self.best_by):
            raise SettingError(
                "With tasks, all are evaluated after each: leave out eval_every, eval_video "
                "and best_by."
            )


def groups(algorithm: str, learner: Any = None) -> tuple[type[Settings], ...]:
    """The declarations of all that can be set for an algorithm, or a regime with this learner."""
    if algorithm in REGIMES:
        regime = REGIMES[algorithm]
        learner = regime.check_field("learner", learner or regime.defaults()["learner"])
        return RunSettings, regime, ALGORITHMS[learner], AgentSettings
    if algorithm not in ALGORITHMS:
        raise SettingError(unknown("algorithm", algorithm, [*ALGORITHMS, *REGIMES]))
    return RunSettings, ALGORITHMS[algorithm], AgentSettings


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked description of a run."""

    algorithm: str
    env: str
    run: RunSettings
    settings: dict[str, Any]
    """The keywords of the agent's constructor, all of them."""

    @classmethod
    def resolve(
        cls,
        algorithm: str,
        env: str,
        flags: Mapping[str, Any],
        file: Path | None = None,
        preset: str | None = None,
    ) -> "Config":
        """Layer the sources. `preset` defaults to the environment's, and "none" takes none.

        A row of RL Zoo's was tuned over SB3's defaults, so under one the default is "none".
        """
        algorithm, flags = canonical(algorithm), with_underscores(flags)
        declared = groups(algorithm, flags.get("learner"))
        source = None if file is None else ConfigFile(file, algorithm, env)
        if source is not None:
            with source.blaming("learner"):
                declared = groups(algorithm, flags.get("learner", source.values.get("learner")))
            _check_file(source, declared)
            preset = "none" if preset is None and source.is_zoo else preset
        for name, value in flags.items():
            check = functools.partial(_check_one, declared, name)
            flags[name] = yaml_files.as_meant(value, check)
            check(flags[name])
        with contextlib.nullcontext() if source is None else source.blaming(apart_from=flags):
            given = _overlaid({} if source is None else source.values, flags)
            config = cls._completed(algorithm, env, declared, given, preset)
            _check_modules(config, is_vouched=source is None or "tasks" in flags)
            return config

    @classmethod
    def _completed(
        cls,
        algorithm: str,
        env: str,
        declared: tuple[type[Settings], ...],
        given: dict[str, Any],
        preset: str | None,
    ) -> "Config":
        if preset is None:
            preset = presets.usual(algorithm, env, given.get("env_kwargs") or {})
        if preset != "none":
            base = presets.whole_preset(algorithm, preset, given.pop("objective", None))
            if declared != groups(algorithm):  # a regime's presets are for its usual learner
                kept = RunSettings.defaults() | declared[1].defaults()
                base = {name: value for name, value in base.items() if name in kept}
            if algorithm == "rarl" and given.get("disturbance", "auto") is None:
                adversarys = declared[1].defaults().keys() - {"learner"}
                base = {name: value for name, value in base.items() if name not in adversarys}
            given = _overlaid(base, given)
        given.setdefault("seed", 0)
        run, *others = (
            group(**{name: value for name, value in given.items() if name in group.defaults()})
            for group in declared
        )
        assert isinstance(run, RunSettings)
        settings = {name: value for group in others for name, value in group.values().items()}
        if run.tasks and algorithm in REGIMES:
            raise SettingError(f"tasks is for a sequence of tasks, which {algorithm} cannot take.")
        if not run.steps and "offline_steps" not in settings:
            raise SettingError(f"steps must be at least 1: {algorithm} has no offline phase.")
        return cls(algorithm, env, run, settings)

    @classmethod
    def load(cls, path: Path) -> "Config":
        """The config that a run folder holds."""
        values = yaml_files.read(path)
        names = [
            values.get(key) if isinstance(values, dict) else None for key in ("algorithm", "env")
        ]
        if not all(isinstance(name, str) for name in names):
            raise SettingError(f"{path} must name an algorithm and an env.")
        # It stands for the command line that made it, so its tasks count as flags.
        tasks = {"tasks": values["tasks"]} if "tasks" in values else {}
        return cls.resolve(str(names[0]), str(names[1]), tasks, path, "none")

    def plain(self) -> dict[str, Any]:
        """Every setting as plain data."""
        return dict(to_plain(self.run.values() | self.settings, {}))

    def to_yaml(self) -> str:
        """Every value, so that the file gives the same run whatever the presets become."""
        values = {"algorithm": self.algorithm, "env": self.env, **self.plain()}
        return yaml_files.dump(values)


def _check_modules(config: Config, *, is_vouched: bool) -> None:
    """An id such as `module:Id-v0` imports its module, and `module:function` calls a function.

    A config file may name no module but that of the command's environment.
    """
    for env_id in (config.env, *config.run.tasks):
        module = env_id.rpartition(":")[0] if isinstance(env_id, str) else ""
        if module.partition(".")[0] in sys.stdlib_module_names:
            raise SettingError(f"{env_id} is in Python's own library, which has no environments.")
        if module and not is_vouched and module != config.env.rpartition(":")[0]:
            raise SettingError(
                f"tasks names the module {module}, and a config file never imports code. "
                "Give the tasks on the command line."
            )


def _overlaid(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` over `base`; within keyword dictionaries, key by key."""
    merged = {**base, **top}
    for name in KEYWORD_DICTIONARIES:
        if base.get(name) and top.get(name):
            merged[name] = {**base[name], **top[name]}
    return merged


def _check_one(declared: tuple[type[Settings], ...], name: str, value: Any) -> None:
    for group in declared:
        if name in group.defaults():
            group.check_field(name, value)
            return
    raise SettingError(
        unknown("setting", name, [n for group in declared for n in group.defaults()])
    )


def _check_whole(declared: tuple[type[Settings], ...], name: str, value: Any) -> None:
    """The learners complete two checks. They need JAX, so they are only imported if asked."""
    _check_one(declared, name, value)
    if name == "objective":
        checked(name, value, import_module("rollwright.learners.objectives").check)
    elif name == "replay":
        assembly = import_module("rollwright.replay.sampling")
        checked(name, value, assembly.Parts.coerce)


def _check_file(file: ConfigFile, declared: tuple[type[Settings], ...]) -> None:
    for name, value in file.values.items():
        check = functools.partial(_check_whole, declared, name)
        file.values[name] = yaml_files.as_meant(value, check)
        with file.blaming(name):
            check(file.values[name])
