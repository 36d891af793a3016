"""RL Zoo's hyperparameter files: choosing an environment's row, and saying it in our settings."""

import ast
import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rollwright.envs import registry
from rollwright.envs.suites import atari
from rollwright.errors import RollwrightError, SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, checked
from rollwright.settings.noise import action_noise
from rollwright.storage.yaml_files import LONGEST_NUMBER, Keyed, as_meant

_LONGEST = 10_000
_MOST = 10**LONGEST_NUMBER
_CLASS = re.compile(r"((th|torch)\.)?(nn|optim)\.(?P<name>\w+)|(?P<bare>[A-Z]\w*)")


def parse(text: str) -> Any:
    """Literals and `dict(...)`. A class, such as `nn.ReLU` or `RMSpropTFLike`, gives its name."""
    if len(text) > _LONGEST:
        raise SettingError(f"This text is longer than the limit of {_LONGEST:,} characters.")
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except SettingError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it is malformed")
        raise SettingError(f"Cannot read {text!r:.80}: {cause}.") from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(int(value)) | ast.UnaryOp(_, ast.Constant(int(value))) if value > _MOST:
            raise SettingError(f"A number has more than {LONGEST_NUMBER} digits.")
        case ast.Constant(None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, items) if None not in keys:
            return _dictionary([str(_value(key)) for key in keys], items)
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            names = [str(each.arg) for each in keywords]
            return _dictionary(names, [each.value for each in keywords])
    assert node is not None
    if found := _CLASS.fullmatch(ast.unparse(node)):
        return found["name"] or found["bare"]
    raise SettingError(
        f"{ast.unparse(node):.80} is code, which a config file never runs. Use numbers, strings, "
        "lists, dict(...) and names such as nn.ReLU."
    )


def _dictionary(names: list[str], items: list[ast.expr]) -> dict[str, Any]:
    if repeated := [name for index, name in enumerate(names) if name in names[:index]]:
        raise SettingError(f"{repeated[0]} is given twice.")
    return dict(zip(names, map(_value, items), strict=True))


Blaming = Callable[[str], contextlib.AbstractContextManager[None]]

_VERSIONED = re.compile(r"(?P<name>.+)-v(?P<version>\d+)")
_HOLD_PYTHON = (
    "policy_kwargs",
    "normalize",
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "monitor_kwargs",
)
_ARGUMENTS = {
    "seed": "seed",
    "n_timesteps": "steps",
    "eval_freq": "eval_every",
    "eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
}
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_CLASSIC_PROTOCOL = {"noop_max": 30, "frame_skip": 4, "screen_size": 84, "clip_reward": True}
_ATARI_OPTIONS = {
    "terminal_on_life_loss": "terminal_on_life_loss",
    "action_repeat_probability": "repeat_action_probability",
}


def has_rows(document: Mapping[Any, Any]) -> bool:
    """Whether a file's keys are environments, not settings."""
    return any(
        isinstance(row, Mapping) and (key in ("default", "atari") or _VERSIONED.fullmatch(str(key)))
        for key, row in document.items()
    )


def row_for(env: str, document: Keyed, path: Path) -> Keyed:
    """The id's own row; `atari` for a game; that of its newest other version; or `default`."""
    env_id = env.rpartition(":")[2]
    versions = {
        int(found["version"]): found.string
        for found in map(_VERSIONED.fullmatch, map(str, document))
        if found and found["name"] == env_id.rpartition("-v")[0]
    }
    fitting = [env_id, *["atari"] * (env_id not in document and _is_atari(env))]
    others = [*(versions[version] for version in sorted(versions, reverse=True)), "default"]
    name = next((name for name in fitting + others if name in document), None)
    if name is None:
        raise SettingError(f"{path} has no row for {env_id}, and none called default.")
    where = f"{path}, line {document.lines[name]}"
    if not isinstance(document[name], Keyed):
        raise SettingError(f"{where}: {name} must hold lines such as `n_timesteps: 1e6`.")
    if name not in fitting:
        warnings.warn(f"{where}: {env_id} has no row of its own, so it takes {name}.", stacklevel=2)
    return document[name]


def is_command_line(document: Mapping[Any, Any]) -> bool:
    """Whether this is the `args.yml` that Zoo saves beside an agent and its `config.yml`."""
    return document.keys() >= {"algo", "env"}


def from_command_line(arguments: Keyed, blaming: Blaming) -> dict[str, Any]:
    """What it adds to `config.yml`, under our names. The rest is about Zoo's folders and tools."""
    for name in ("trained_agent", "optimize_hyperparameters", "eval_env_kwargs"):
        if arguments.get(name) and arguments[name] != arguments.get("env_kwargs"):
            with blaming(name):
                raise SettingError(f"{name} cannot be honoured. Give the config.yml instead.")
    values = {}
    for name, ours in _ARGUMENTS.items():
        with blaming(name):
            number = checked(name, arguments.get(name, -1), checks.number())
            if number >= (name != "seed"):  # Zoo's word for none is -1
                values[ours] = checked(name, arguments[name], checks.count(0))
            elif name == "eval_freq" and name in arguments:
                values[ours] = 0
    with blaming("env_kwargs"):
        changes = checked("env_kwargs", arguments.get("env_kwargs"), checks.keywords)
    return values | ({"env_kwargs": changes} if changes else {})


def _is_atari(env: str) -> bool:
    with contextlib.suppress(RollwrightError):  # an unknown id is reported when it is made
        return atari.looks_like_atari(env) or atari.is_atari(registry.find_spec(env))
    return False


def translated(row: Keyed, env: str, blaming: Blaming) -> Keyed:
    """A row under our names. A new setting has the line of the key that it came from."""
    values = Keyed(row)
    values.lines = dict(row.lines)

    def replace(old: str, new: str, convert: Callable[[Any], Any]) -> None:
        if old not in values:
            return
        with blaming(old):
            if (value := checked(old, values.pop(old), convert)) is None:
                return
            if new == "env_kwargs":
                value = {**value, **checked(new, values.get(new), checks.keywords)}
            elif new in values:
                raise SettingError(f"Give one of {old} and {new}.")
        values[new] = value
        if old in row.lines:
            values.lines.setdefault(new, row.lines[old])

    for name in ("vec_env_wrapper", "callback"):
        replace(name, name, functools.partial(_refuse_classes, name))
    values.setdefault("env_wrapper", None)
    for name in values.keys() & {"frame_stack", "n_timesteps", "noise_std"}:
        values[name] = as_meant(values[name], checks.number())
    replace("frame_stack", "env_kwargs", lambda depth: {"frame_stack": checks.count()(depth)})
    replace("env_wrapper", "env_kwargs", lambda value: _wrappers(value, env))
    for name in _HOLD_PYTHON:
        replace(name, name, lambda value: parse(value) if type(value) is str else value)
    replace("n_timesteps", "steps", checks.count())
    if "n_episodes_rollout" in values and values.get("train_freq") == -1:  # before SB3 1.0
        del values["train_freq"]
    replace(
        "n_episodes_rollout",
        "train_freq",
        lambda count: None if count == -1 else [count, "episode"],
    )
    replace("monitor_kwargs", "log_info", _info_keywords)
    replace("noise_std", "noise_std", checks.optional(checks.number(0)))
    replace("noise_type", "action_noise", lambda kind: _noise(kind, values))
    replace("replay_buffer_class", "replay", lambda kind: _replay(kind, values))
    for name, needed in (("noise_std", "noise_type"), ("replay_buffer_kwargs", "HerReplayBuffer")):
        with blaming(name):
            if values.pop(name, None):
                raise SettingError(f"{name} needs {needed}.")
    return values


def _classes(value: Any) -> dict[str, dict[str, Any]]:
    """Arguments by class, from a dotted name, `{name: arguments}` or a list of those."""
    classes = {}
    for item in value if isinstance(value, list) else filter(None, [value]):
        if not isinstance(item, str | Mapping):
            raise Expected("a class's dotted name, or a list of them")
        for name, options in ({item: None} if isinstance(item, str) else item).items():
            classes[str(name)] = checks.keywords(options)
    return classes


def _refuse_classes(key: str, value: Any) -> None:
    if names := _classes(value):
        raise SettingError(
            f"{key} names {', '.join(names)}, and RL Zoo's files never import code. Remove it "
            "there, and give --env-wrapper or --callback a module:object of your own."
        )


def _wrappers(value: Any, env: str) -> dict[str, Any] | None:
    """The `env_kwargs` that do what the wrappers would. Without any, a game is bare."""
    wrappers = _classes(value)
    options = wrappers.pop(_ATARI_WRAPPER, None)
    _refuse_classes("env_wrapper", wrappers)
    if not _is_atari(env):
        if options is not None:
            raise SettingError(f"AtariWrapper needs an Atari game, not {env}.")
        return None
    if options is None:
        return {"protocol": None}
    for name in options.keys() - _ATARI_OPTIONS.keys():
        if (name, options[name]) not in _CLASSIC_PROTOCOL.items():
            raise SettingError(
                f"AtariWrapper's {name}={options[name]!r} cannot be honoured. Only "
                f"{' and '.join(_ATARI_OPTIONS)} may differ from their defaults."
            )
    kept = {ours: options[name] for name, ours in _ATARI_OPTIONS.items() if name in options}
    return {"protocol": "classic", "frame_stack": 1, **kept}


def _info_keywords(value: Any) -> Any:
    if checks.keywords(value).keys() - {"info_keywords"}:
        raise Expected("a dictionary with only info_keywords")
    return (value or {}).get("info_keywords")


def _noise(kind: Any, values: Keyed) -> dict[str, Any] | None:
    if kind is None:
        return None
    if "noise_std" not in values:
        raise SettingError("noise_type needs noise_std.")
    return {"name": action_noise(checks.text(kind).strip()).name, "sigma": values.pop("noise_std")}


def _replay(kind: Any, values: Keyed) -> dict[str, Any] | None:
    if kind in (None, "ReplayBuffer", "DictReplayBuffer"):
        return None
    if kind != "HerReplayBuffer":
        raise Expected("HerReplayBuffer")
    return {"name": "hindsight", **checks.keywords(values.pop("replay_buffer_kwargs", None))}
