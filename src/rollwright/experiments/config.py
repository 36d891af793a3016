"""What to train: flags over a config file, over a preset."""

import contextlib
import dataclasses
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from rollwright import registry
from rollwright.envs.registry import with_version
from rollwright.errors import SettingError
from rollwright.experiments import other_names, presets, references, trust
from rollwright.experiments.config_files import ConfigFile, read_saved, with_underscores
from rollwright.experiments.references import Code, as_data, code_in, objects, with_code
from rollwright.interop import zoo
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import Check, Expected, Missing, Settings, checked, setting
from rollwright.settings.plain import holds_code, to_plain
from rollwright.storage import yaml_files
from rollwright.storage.yaml_files import Keyed

_LEARNERS = ("learner", "adversary_learner")
_RESERVED = (
    *("algorithm", "env", "registered", "digests"),
    *("out", "config", "preset", "seeds", "workers", "trust"),
)
"""The keys of `config.yaml`, and the arguments of `train`, that are not settings."""
WRAPPERS = ("env_wrapper", "vec_env_wrapper")
_OMITTED_IF_EMPTY = ("callback", *WRAPPERS, "start_from", "registered", "digests")
_TEXT = (str, "str", str | None, "str | None", tuple[str, ...], "tuple[str, ...]")
_PLAIN_FIELDS: dict[Any, Check] = dict.fromkeys((int, "int"), checks.count(-(2**63)))
_PLAIN_FIELDS |= dict.fromkeys((bool, "bool"), checks.flag)
_NOT_INHERITED = (
    *("seed", "device", "n_devices", "backend", "tensorboard_log", "verbose"),
    *("demonstrations", "cloning_data"),
)
"""What `start_from` leaves behind: it belongs to a machine or to one run, not to the agent."""
_WHOLE_CHECKS = {
    "objective": "rollwright.objectives:check",
    "replay": "rollwright.replay.sampling:Parts.coerce",
    "reward_fn": "rollwright.rewards:coerce",
}
"""They need JAX, so they are imported only for code, or to find a mistake's line in a file."""
_ARGUMENTS = {
    "objective": ["a sample"],
    "extra_loss": ["the networks", "a batch"],
    "reward_fn": ["a transition"],
    "callback": ["locals", "globals"],
    "env_wrapper": ["an environment"],
    "vec_env_wrapper": ["a VecEnv"],
}
"""What a function is called with, so that the wrong one is refused before a folder is made."""
_PYTHON = "python"


def _code_list(wanted: str, is_fit: Callable[[Any], bool]) -> Check:
    """One item or several. Nothing is made yet, since that may have effects."""

    def check(value: Any) -> tuple[Code, ...]:
        items = value if isinstance(value, list | tuple) else [value] * (value is not None)
        for item in items:
            if isinstance(item, str) and "." in item:
                raise Expected(f"module:object, as in {zoo.reference_to(item)}")
            if not (isinstance(item, Code) and (item.is_missing or is_fit(item.target))):
                raise Expected(f"{wanted}, as module:object, or a list of them")
        return tuple(items)

    return check


def _is_callback(target: Any) -> bool:
    return hasattr(target, "on_step") or (callable(target) and not isinstance(target, type))


def _is_wrapper(target: Any) -> bool:
    if not isinstance(target, type):
        return callable(target)
    return hasattr(target, "step") and not hasattr(target, "step_wait")


def _is_vec_wrapper(target: Any) -> bool:
    return hasattr(target, "step_wait") if isinstance(target, type) else callable(target)


def _tasks(value: Any) -> tuple[Any, ...]:
    items = [value] if isinstance(value, str) else value or ()
    if not isinstance(items, list | tuple) or not all(isinstance(i, str | Mapping) for i in items):
        raise Expected("a list of ids, or of dictionaries of env_kwargs")
    return tuple(items)


class RunSettings(Settings):
    """How long a run lasts, and what it does along the way."""

    steps: int = setting(1_000_000, checks.count(0), "steps to train for, over all environments")
    checkpoint_every: int | None = setting(
        None, checks.optional(checks.count(0)), "steps between checkpoints; a tenth; 0 for none"
    )
    keep_checkpoints: int = setting(3, checks.count(), "how many of the newest checkpoints stay")
    eval_every: int | None = setting(
        None, checks.optional(checks.count(0)), "steps between evaluations; a tenth; 0 for none"
    )
    eval_episodes: int = setting(5, checks.count(), "episodes in each evaluation")
    eval_horizon: int | None = setting(
        None, checks.optional(checks.count()), "cut evaluation episodes after this many steps"
    )
    eval_video: bool = setting(False, checks.flag, "record a video at each evaluation")
    best_by: str | None = setting(
        None, checks.optional(checks.text), "info key that chooses best.zip, in place of the return"
    )
    best_by_training: bool = setting(
        False, checks.flag, "the training episodes' mean return chooses best.zip, not evaluations"
    )
    log_interval: int | None = setting(
        None, checks.optional(checks.count()), "updates (with replay, episodes) between log rows"
    )
    tasks: tuple[Any, ...] = setting(
        (), _tasks, "ids, or env_kwargs for ENV, that share the steps in turn: [{g: 10}, {g: 5}]"
    )
    reset_optimizer: bool = setting(False, checks.flag, "start the optimiser anew with each task")
    callback: tuple[Code, ...] = setting(
        (), _code_list("a callback", _is_callback), "callbacks of your own, as module:object"
    )
    env_wrapper: tuple[Code, ...] = setting(
        (),
        _code_list("a wrapper of one environment (vec_env_wrapper takes a VecEnv's)", _is_wrapper),
        "wrappers, as module:object; the first is innermost",
    )
    vec_env_wrapper: tuple[Code, ...] = setting(
        (),
        _code_list("a wrapper of a VecEnv (env_wrapper takes one environment's)", _is_vec_wrapper),
        "wrappers of SB3's VecEnv, around all the environments together",
    )
    start_from: str | None = setting(
        None, checks.optional(checks.text), "fine-tune this checkpoint or run folder; also --from"
    )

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
        if self.best_by and self.best_by_training:
            raise SettingError("Give one of best_by and best_by_training.")
        if self.best_by_training and (self.tasks or not self.steps):
            raise SettingError("best_by_training needs steps of training, all in one task.")


def learner_of(given: Any) -> tuple[str | Code, dict[str, Any]]:
    """A registered name, or else a class; and if it is an instance, what that has set.

    `module:name` may also be a name that the module registers.
    """
    given = with_code(given, is_class=True) if isinstance(given, Mapping) else given
    if isinstance(given, str) and ":" not in given:
        if "." in given:
            raise SettingError(f"Write a learner of your own as module:Class, got {given}.")
        other_names.refuse_algorithm(given)
        return registry.canonical(given), {}
    if isinstance(given, str) and not given.startswith(references.IN_PYTHON):
        module, name = references.import_module(given), given.rpartition(":")[2]
        if not hasattr(module, name) and registry.canonical(name) in registry.names():
            return registry.canonical(name), {}
    code = given if isinstance(given, Code) else Code.of(given)
    if code.is_missing:
        raise references.not_stored({"learner": code})
    target, values = code.target, dict(code.arguments)
    if isinstance(target, Settings):
        values, code = _chosen_in(target) | values, Code.of(type(target))
        target = code.target
    elif isinstance(target, type) and vars(target).get("algorithm") in registry.names():
        return vars(target)["algorithm"], values  # such as rw.SAC
    try:
        return registry.name_of(registry.learner_class(target)) or Code(
            code.reference, target
        ), values
    except SettingError as error:
        raise SettingError(f"{code} is no learner. {error}") from None


def _chosen_in(settings: Settings) -> dict[str, Any]:
    """Those that were set, or differ from their defaults; within `policy_kwargs`, key by key."""
    chosen = {}
    for name, default in settings.defaults().items():
        value = getattr(settings, name)
        usual = default if default is dataclasses.MISSING else settings.check_field(name, default)
        if name == "policy_kwargs" and isinstance(value, Settings):
            chosen[name] = {
                key: item
                for key, item in value.values().items()
                if key in value._set_fields or item != getattr(usual, key)
            }
        elif (
            name in settings._set_fields
            or holds_code(value)
            or to_plain(value, {}) != to_plain(usual, {})
        ):
            chosen[name] = value
    return chosen


def groups(algorithm: Any, learner: Any = None) -> tuple[type[Settings], ...]:
    """The declarations of all that can be set for an algorithm, or a regime with this learner."""
    own = registry.settings_class(objects(algorithm := learner_of(algorithm)[0]))
    inner: list[type[Settings]] = []
    if registry.is_regime(algorithm):
        learner = objects(learner_of(learner or own.defaults()["learner"])[0])
        inner.append(registry.settings_class(own.check_field("learner", learner)))
    mine = (inner or [own])[0]
    reserved = {*RunSettings.defaults(), *AgentSettings.defaults(), *_RESERVED}
    if taken := mine.defaults().keys() & reserved:
        raise SettingError(
            f"{mine.__name__} has a hyperparameter called {min(taken)}, as every run has. "
            "Give it another name."
        )
    return RunSettings, own, *inner, AgentSettings


def environment_of(given: Any) -> str | Code:
    """An id, which may be `module:Id`; or else a class, a function or a compiled environment."""
    if isinstance(given, str):
        if not references.is_reference(given):
            references.make_importable(given)
            return with_version(given)  # which finds its preset, and stays the same on resuming
        if not given.startswith(references.IN_PYTHON):
            references.import_module(given)
            if given.rpartition(":")[2] in gymnasium.registry:
                return given
    code = given if isinstance(given, Code) else Code.of(given)
    if not (callable(code.target) or hasattr(code.target, "legal_actions")):
        raise SettingError(
            f"A run makes its own environments, so it needs an id, a class, a function that makes "
            f"one, or a compiled environment. {code} is none of those."
        )
    return code


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked description of a run. Where it holds users' code, there is a `Code`."""

    algorithm: str | Code
    env: str | Code
    run: RunSettings
    settings: dict[str, Any]
    """The keywords of the agent's constructor, all of them."""
    registered: dict[str, list[Code]] = dataclasses.field(default_factory=dict)
    """What the names that the user has registered stand for: a class, and a regime's settings."""

    @classmethod
    def resolve(
        cls,
        algorithm: Any,
        env: Any,
        flags: Mapping[str, Any],
        file: Path | None = None,
        preset: str | None = None,
        hyperparams: Mapping[str, Any] | None = None,
    ) -> "Config":
        """Layer what the user has asked for, and remember the modules that it names.

        `preset` defaults to the environment's, and "none" takes none. A row of RL Zoo's was tuned
        over SB3's defaults, so under one the default is "none". `hyperparams` are keys of such a
        row, which change the file's, or else count as flags.
        """
        env = environment_of(env)
        source = None if file is None else ConfigFile(file, as_data(env), hyperparams)
        if hyperparams and not (source and source.is_zoo):
            more = zoo.translated(
                Keyed(hyperparams), as_data(env), _blaming_nothing, is_whole=False
            )
            flags = presets.overlaid(more, flags)
        if source is not None and "start_from" not in flags:
            source.keep_start()
        config = cls._layered(algorithm, env, flags, source, preset)
        trust.record(config.described(digests=False))
        return config

    @classmethod
    def load(cls, path: Path, code: Mapping[str, Any] | None = None) -> "Config":
        """The config that a run folder holds, if its modules are trusted."""
        return cls.from_saved(read_saved(path), path, code)

    @classmethod
    def from_saved(
        cls, saved: Mapping[str, Any], path: Path, code: Mapping[str, Any] | None = None
    ) -> "Config":
        """From what `described` gave. `code` replaces the code that it names."""
        values, given = with_underscores(saved, path), with_underscores(code or {})
        trust.record(given)
        _replace_code(values, given, path)
        trust.require(values, path)
        _register(values.pop("registered", None), path)
        values.pop("digests", None)
        algorithm, env = values.pop("algorithm"), values.pop("env")
        try:
            return cls._layered(algorithm, environment_of(env), values, None, "none")
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from error.__cause__

    @classmethod
    def _layered(
        cls,
        algorithm: Any,
        env: str | Code,
        flags: Mapping[str, Any],
        source: ConfigFile | None,
        preset: str | None,
    ) -> "Config":
        flags, in_file = with_underscores(flags), Keyed() if source is None else source.values
        blaming = _blaming_nothing if source is None else source.blaming
        if source is not None:
            _register(in_file.pop("registered", None), source.path)
            in_file.pop("digests", None)
            preset = "none" if preset is None and source.is_zoo else preset
        typed, (algorithm, of_instance) = algorithm, learner_of(algorithm)
        learner = algorithm
        if registry.is_regime(algorithm):
            usual = registry.settings_class(algorithm).defaults()["learner"]
            with _blaming_nothing() if "learner" in flags else blaming("learner"):
                asked = flags.get("learner", in_file.pop("learner", None)) or usual
                learner, of_instance = learner_of(asked)
                groups(algorithm, learner)
            flags["learner"] = learner
        declared = groups(algorithm, learner)
        flags = presets.overlaid(_with_all_code(declared, of_instance), flags)
        if source is not None:  # a variant may take the file of its baseline
            names = [as_data(algorithm), presets.family(objects(algorithm)), str(typed)]
            source.require("algorithm", names, registry.canonical)
            source.require("env", [as_data(env)], registry.canonical)
            for name, value in in_file.items():
                with blaming(name):
                    in_file[name] = _checked(declared, name, value, is_whole=True)
        flags = {name: _checked(declared, name, value) for name, value in flags.items()}
        with blaming(apart_from=flags):
            given = presets.overlaid(in_file, flags)
            base = _base(algorithm, learner, env, declared, given, preset)
            return cls._completed(algorithm, env, declared, _recovered(base, given))

    @classmethod
    def _completed(
        cls,
        algorithm: str | Code,
        env: str | Code,
        declared: tuple[type[Settings], ...],
        given: dict[str, Any],
    ) -> "Config":
        run = RunSettings(**RunSettings.taken_from(given)[0])
        settings: dict[str, Any] = {}
        for group in declared[1:]:
            own = group.taken_from({"seed": 0, **given})[0]
            normal = group(**{k: _to_check(group, k, v) for k, v in own.items()}).values()
            for name in normal.keys() & _WHOLE_CHECKS:  # as a shipped algorithm's config has them
                normal[name] = objects(own.get(name, group.defaults()[name]))
            settings |= {name: _stored(own.get(name), value) for name, value in normal.items()}
        if run.tasks and registry.is_regime(algorithm):
            raise SettingError(f"tasks is for a sequence of tasks, which {algorithm} cannot take.")
        if run.vec_env_wrapper and registry.is_regime(algorithm):
            raise SettingError(
                f"{algorithm} arranges its own environments: use no vec_env_wrapper."
            )
        for text in trust.mentioned(as_data([run.tasks, settings["env_kwargs"]])):
            if text in run.tasks or references.is_own(text.rpartition(":")[0]):
                references.make_importable(text)
        names = [algorithm, *(settings.get(name) for name in _LEARNERS)]
        registered = {name: _registration(name) for name in names if isinstance(name, str)}
        return cls(algorithm, env, run, settings, {k: v for k, v in registered.items() if v})

    def plain(self, *, keep_code: bool = False) -> dict[str, Any]:
        """Every setting as plain data."""
        values = as_data(self.run.values() | self.settings, keep_code=keep_code)
        return {k: v for k, v in values.items() if v or k not in _OMITTED_IF_EMPTY}

    def described(self, *, digests: bool = True) -> dict[str, Any]:
        """All of it as plain data, which gives the same run whatever the presets become."""
        more = {"registered": as_data(self.registered), "digests": digests and self.digests()}
        values = {"algorithm": as_data(self.algorithm), "env": as_data(self.env), **self.plain()}
        return values | {name: value for name, value in more.items() if value}

    def to_yaml(self) -> str:
        """The text of a run's `config.yaml`."""
        return yaml_files.dump(self.described())

    def code(self) -> dict[str, list[Code]]:
        """All that it holds, by setting."""
        values = {
            "algorithm": self.algorithm,
            "env": self.env,
            **self.run.values(),
            **self.settings,
        }
        for name in values.keys() & {"algorithm", *_LEARNERS}:
            values[name] = self.registered.get(values[name], values[name])
        return {name: code for name, value in values.items() if (code := [*code_in(value)])}

    def digests(self) -> dict[str, str]:
        """Of the code of each setting. Callbacks have none, since running changes them."""
        found = {
            name: references.digest(tuple(each.digest for each in code))
            for name, code in self.code().items()
            if name != "callback" and not any(each.is_missing for each in code)
        }
        return found and {**found, _PYTHON: "{}.{}".format(*sys.version_info)}

    def changed_code(self, saved: Mapping[str, Any]) -> list[str]:
        """The settings whose code is not what a saved config had, as far as that can be told."""
        before, now = saved.get("digests"), self.digests()
        if not isinstance(before, Mapping) or before.get(_PYTHON) != now.get(_PYTHON):
            return []
        return [name for name in now if before.get(name) != now[name]]

    def difference(self, saved: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
        """A setting that a saved config has otherwise, with that value and ours.

        Nothing that it names is imported.
        """
        now = self.described(digests=False)
        is_alike = all(saved.get(name) == now[name] for name in ("algorithm", "env"))
        if is_alike and not self.code() and trust.mentioned(saved) <= trust.mentioned(now):
            # An earlier version may have had fewer settings, or have spelt them otherwise.
            values = {k: v for k, v in saved.items() if k in now.keys() - {"algorithm", "env"}}
            saved = {
                **saved,
                **self._layered(self.algorithm, self.env, values, None, "none").plain(),
            }
        for name in {**now, **saved}:
            is_known = name in saved or name in _OMITTED_IF_EMPTY
            if is_known and name != "digests" and saved.get(name) != now.get(name):
                return name, saved.get(name), now.get(name)
        return None

    def require_code(self, names: Collection[str] | None = None) -> None:
        """Refuse to go on if some code was given in Python, and has not been given again."""
        missing = {
            name: each
            for name, code in self.code().items()
            for each in code
            if each.is_missing and (names is None or name in names)
        }
        if missing:
            raise references.not_stored(missing)

    def register(self) -> None:
        """Make its names known in this process."""
        _register(self.registered, Path())

    def replace(self, **changes: Any) -> "Config":
        """A copy with some of the agent's settings changed, unchecked."""
        return dataclasses.replace(self, settings=self.settings | changes)


def _blaming_nothing(*names: Any, **more: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


# Names that users have registered


def _registration(name: str) -> list[Code]:
    if presets.names(name):
        return []
    if registry.is_regime(name):
        kinds = [registry.regime_class(name), registry.settings_class(name)]
    else:
        kinds = [registry.learner_class(name)]
    return [] if references.is_ours(kinds[0]) else [*map(Code.of, kinds)]


def _register(registered: Any, path: Path) -> None:
    """Register what a config says that names stand for, unless it only names what is known."""
    for name, listed in checked(f"{path}: registered", registered, checks.keywords).items():
        if not isinstance(listed, list) or len(listed) not in (1, 2):
            raise SettingError(f"{path}: registered must hold a list of classes for each name.")
        if registry.canonical(str(name)) in registry.names() and not any(code_in(listed)):
            continue
        code = [each if isinstance(each, Code) else Code.of(each) for each in listed]
        if code[0].is_missing:
            raise references.not_stored({"learner": code[0]})
        if len(code) == 1:
            registry.register(name, code[0].target)
        else:
            registry.register_regime(name, code[0].target, settings=code[1].target)


def _replace_code(values: Keyed, given: Mapping[str, Any], path: Path) -> None:
    """Put what the user gives in the place of the code that a saved config names."""
    for key, value in given.items():
        name = "algorithm" if key == "learner" and key not in values else key
        saved, registered = values.get(name), values.get("registered")
        named = [*references.named_in(saved)]
        wanted = [each for each in named if each.startswith(references.IN_PYTHON)] or named
        if isinstance(saved, str) and isinstance(registered, dict) and saved in registered:
            registered[saved] = [Code.of(value)]
        elif name == "env" and (":" in str(saved) or str(value).endswith(f":{saved}")):
            values[name] = value  # which may name the module that registers its id
        elif not wanted:
            advice = " To extend it, use resume --steps." * (key == "steps")
            raise SettingError(
                f"{path} names no code for {key}. A run keeps its other settings.{advice}"
            )
        elif isinstance(value, Mapping | list | tuple):
            values[name] = presets.overlaid(values, {name: value})[name]
        elif len(wanted) == 1:
            values[name] = references.substituted(saved, wanted[0], value)
        else:
            raise SettingError(
                f"{path} names {' and '.join(wanted)} for {key}. Give the whole setting, in the "
                "form that it has there."
            )


# Layers beneath what was given


def _base(
    algorithm: str | Code,
    learner: str | Code,
    env: str | Code,
    declared: tuple[type[Settings], ...],
    given: dict[str, Any],
    preset: str | None,
) -> dict[str, Any]:
    """The preset or the agent to start from, beneath the defaults of a user's learner."""
    family, base = presets.family(objects(algorithm)), {}
    chosen = preset or presets.usual(family, as_data(env), given.get("env_kwargs") or {})
    if chosen != "none":
        base = presets.whole_preset(family, chosen, given)
        if "objective" in given:
            given["objective"] = base["objective"]
    usual = declared[1].defaults()["learner"] if registry.is_regime(algorithm) else None
    if usual not in (None, presets.family(objects(learner))):  # a regime's presets are for that
        kept = RunSettings.defaults() | declared[1].defaults()
        base = {name: value for name, value in base.items() if name in kept}
    group = declared[-2]  # the learner's, whose defaults may be code too
    defaults = {k: v for k, v in group.defaults().items() if v is not dataclasses.MISSING}
    own = {name: _with_code(group, name, default) for name, default in defaults.items()}
    own = {name: value for name, value in own.items() if any(code_in(value))}
    own |= _with_all_code(declared, presets.own_defaults(objects(learner)))
    base = presets.overlaid(base, own)
    if given.get("start_from") is not None:
        start = Path(given["start_from"])
        given["start_from"] = str(start / "model.zip" if start.is_dir() else start)
        if preset is None:
            kept = RunSettings.taken_from(base)[0]
            inherited = _inherited(start, algorithm, env, declared, presets.overlaid(own, given))
            base = presets.overlaid(kept | inherited, own)
    return base


def _inherited(
    start: Path,
    algorithm: str | Code,
    env: str | Code,
    declared: tuple[type[Settings], ...],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The settings of the agent in a run folder or a checkpoint."""
    known = [name for group in declared[1:] for name in group.defaults()]
    if start.is_dir():
        if not (start / "model.zip").is_file():
            raise SettingError(f"{start} has no model.zip. Name a finished run, or a checkpoint.")
        saved = read_saved(start / "config.yaml")
        values, is_same_env = dict(saved), saved["env"] == as_data(env)
    else:
        code = {name: value for name, value in given.items() if any(code_in(value))}
        code = {name: value for name, value in code.items() if name in known}
        code |= {"learner": algorithm} if isinstance(algorithm, Code) else {}
        load = pkgutil.resolve_name("rollwright.agents.algorithms:load")  # which needs JAX
        with contextlib.closing(load(start, with_replay=False, **objects(code))) as model:
            values = {name: getattr(model, name) for name in known if hasattr(model, name)}
            if "policy" in known:  # the agent's own is a view of its networks
                values["policy"] = model.get_learner().values()["policy"]
            options = values.get("policy_kwargs") or {}
            if hasattr(options.get("features_extractor_class"), "encoder"):
                del options["features_extractor_class"]  # a saved graph, which stays in the file
            is_same_env = isinstance(env, str) and model.is_own_id(env)
    names = {*known, *WRAPPERS} - {*_NOT_INHERITED, *([] if is_same_env else ["env_kwargs"])}
    names -= given.keys() - set(presets.KEYWORD_DICTIONARIES)
    values = {name: value for name, value in values.items() if name in names}
    trust.require(as_data(values), start)
    return _with_all_code(declared, values)


def _recovered(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `base`, but for code that a file could only name, and that `base` has."""

    def recover(below: Any, value: Any) -> Any:
        if isinstance(value, Code) and value.is_missing and as_data(value) == as_data(below):
            return below
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            return {name: recover(below.get(name), item) for name, item in value.items()}
        return value

    return presets.overlaid(base, recover(base, given))


# One setting


def _group_of(declared: tuple[type[Settings], ...], name: str) -> type[Settings]:
    for group in declared:
        if name in group.defaults():
            return group
    known = [each for group in declared for each in group.defaults()]
    raise SettingError(other_names.unknown_setting(name, known))


def _with_all_code(
    declared: tuple[type[Settings], ...], values: Mapping[str, Any]
) -> dict[str, Any]:
    return {name: _with_code(_group_of(declared, name), name, values[name]) for name in values}


def _with_code(group: type[Settings], name: str, value: Any) -> Any:
    field = group.__dataclass_fields__[name]
    is_text = name in ("env_kwargs", "tasks") or field.type in _TEXT
    # Of a user's plain field, only the annotation and the default tell what it takes.
    is_class = isinstance(field.default, type) or (
        not field.metadata and re.search(r"\btype\b|Callable", str(field.type)) is not None
    )
    return with_code(value, is_class=is_class or references.takes_class(name), is_text=is_text)


def _checked(
    declared: tuple[type[Settings], ...], name: str, value: Any, *, is_whole: bool = False
) -> Any:
    """A value as it was meant, with its code found, once that has passed its check."""
    group = _group_of(declared, name)
    value = _with_code(group, name, value)
    field, code = group.__dataclass_fields__[name], [*code_in(value)]
    # A user's plain field has no check, but a flag is only text.
    plain = None if field.metadata else _PLAIN_FIELDS.get(field.type)
    if isinstance(value, list) and isinstance(group.defaults()[name], tuple):
        value = tuple(value)

    def check(value: Any) -> None:
        group.check_field(name, made := _to_check(group, name, value))
        if plain is not None and value is not None:
            checked(name, made, plain)
        if name in _WHOLE_CHECKS and (is_whole or code) and not isinstance(made, Missing | None):
            checked(name, made, pkgutil.resolve_name(_WHOLE_CHECKS[name]))

    if not code:
        check(value := yaml_files.as_meant(value, check))
        return value if plain is None or value is None else plain(value)
    try:
        check(value)
        for each in value if isinstance(value, list | tuple) else [value]:
            if name in _ARGUMENTS and isinstance(each, Code) and inspect.isfunction(each.target):
                inspect.signature(each.make()).bind(*_ARGUMENTS[name])
    except TypeError as error:
        form = f" It is called with {' and '.join(_ARGUMENTS[name])}." if name in _ARGUMENTS else ""
        raise SettingError(f"{code[0]} does not fit {name}: {error}.{form}") from error
    except SettingError as error:
        if any(str(each) in str(error) for each in code):
            raise
        raise SettingError(f"{', '.join(map(str, code))} does not fit: {error}") from None
    return value


def _to_check(group: type[Settings], name: str, value: Any) -> Any:
    """What a setting's check gets. Data in the place of a file's name is for the agent to check."""
    if group is RunSettings:
        return value
    is_data = group.__dataclass_fields__[name].type in _TEXT and any(code_in(value))
    return Missing(name) if is_data else objects(value)


def _stored(given: Any, normal: Any) -> Any:
    """A checked value, but with the `Code` that was given wherever a file could not hold it."""
    if not (code := [*code_in(given)]):
        return normal
    if isinstance(given, Mapping) and isinstance(normal, Settings) and "name" not in given:
        return {name: _stored(given.get(name), item) for name, item in normal.values().items()}
    tables: dict[str, Any] = {}
    to_plain(normal, tables)
    # A user's part may describe itself as its shipped parent would.
    is_part = any(each.is_instantiated for each in code)
    return given if tables or is_part or holds_code(normal) else normal
