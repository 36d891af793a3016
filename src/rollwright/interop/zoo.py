"""RL Zoo's hyperparameter files: choosing an environment's row, and saying it in our settings."""

import ast
import contextlib
import importlib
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
_DOTTED = re.compile(r"([^\W\d]\w*\.)+[^\W\d]\w*")
_COUNTERPARTS = "rollwright.sb3"


def parse(text: str) -> Any:
    """Literals and `dict(...)`. A class, such as `nn.ReLU` or `RMSpropTFLike`, gives its name.

    Any other dotted name gives a reference, such as `mine:Net`. Nothing of it is imported.
    """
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
    if _DOTTED.fullmatch(name := ast.unparse(node)):
        return name.rpartition(".")[2] if _is_known_by_name(name) else reference_to(name)
    raise SettingError(
        f"{ast.unparse(node):.80} is code, which a config file never runs. Use numbers, strings, "
        "lists, dict(...) and names such as nn.ReLU."
    )


def _is_known_by_name(name: str) -> bool:
    return name.startswith("stable_baselines3.") and name.endswith(("RMSpropTFLike", "Buffer"))


def reference_to(dotted: str) -> str:
    """`module:object` for `module.object`. SB3's names give our counterparts, if there are any."""
    module, _, name = dotted.rpartition(".")
    is_sb3 = module.partition(".")[0] in ("stable_baselines3", "sb3_contrib")
    return f"{_COUNTERPARTS if is_sb3 and _has_counterpart(name) else module}:{name}"


def _has_counterpart(name: str) -> bool:
    return hasattr(importlib.import_module(_COUNTERPARTS), name)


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
_NAME_CODE = ("env_wrapper", "vec_env_wrapper", "callback")
_ATARI_WRAPPERS = (
    f"{_COUNTERPARTS}:AtariWrapper",
    "stable_baselines3.common.atari_wrappers:AtariWrapper",
)
_NEED_SB3 = {
    "rl_zoo3.callbacks.ParallelTrainCallback": "trains SB3's own networks in a thread",
    "rl_zoo3.callbacks.RawStatisticsCallback": "needs SB3's logger; see a run's episodes.csv",
}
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


def translated(row: Keyed, env: str, blaming: Blaming, *, is_whole: bool = True) -> Keyed:
    """A row under our names. A new setting has the line of the key that it came from.

    Unless it `is_whole`, what it leaves out means nothing.
    """
    values = Keyed(row)
    values.lines = dict(row.lines)

    def replace(old: str, new: str, convert: Callable[[Any], Any]) -> None:
        if old not in values:
            return
        with blaming(old):
            if (value := checked(old, values.pop(old), convert)) is None:
                return
            if new in values:
                raise SettingError(f"Give one of {old} and {new}.")
        values[new] = value
        if old in row.lines:
            values.lines.setdefault(new, row.lines[old])

    for name in values.keys() & {"frame_stack", "n_timesteps", "noise_std"}:
        values[name] = as_meant(values[name], checks.number())
    replace("frame_stack", "frame_stack", checks.optional(checks.count()))
    for name in _NAME_CODE:
        replace(name, name, _classes)
    if is_whole or "env_wrapper" in values:
        with blaming("env_wrapper"):
            _prepare_game(values, env)
    with blaming("env_kwargs"):
        _stack_frames(values)
    for name in _HOLD_PYTHON:
        replace(name, name, lambda value: parse(value) if type(value) is str else value)
    replace("policy_kwargs", "policy_kwargs", _with_extractor)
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


def _classes(value: Any) -> list[dict[str, Any]]:
    """Each as `{name: module:object, argument: value}`, from Zoo's forms or from that one."""
    return [*map(_class, value if isinstance(value, list) else filter(None, [value]))]


def _class(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping) and ":" in str(item.get("name")):
        return dict(item)
    if not (isinstance(item, str | Mapping) and item):
        raise Expected("a class's dotted name, or a list of them")
    (name, options), *others = ({item: None} if isinstance(item, str) else item).items()
    if others:
        raise SettingError(
            f"{others[0][0]} stands beside {name}. Indent an argument further than its class, and "
            "start each class with a dash."
        )
    name, options = str(name).strip(), checked(f"The arguments of {name}", options, checks.keywords)
    if ":" not in name and not _DOTTED.fullmatch(name):
        raise SettingError(f"Give {name} with its module, as in my_module.MyClass.")
    if name in _NEED_SB3:
        raise SettingError(f"Leave out {name}, which {_NEED_SB3[name]}.")
    if "name" in options:
        raise SettingError(f"{name} cannot be given an argument called name. Set it in a subclass.")
    return {"name": name if ":" in name else reference_to(name), **options}


def _with_extractor(options: Any) -> Any:
    """`policy_kwargs`, with a reference for a features extractor's dotted or bare name."""
    name = options.get("features_extractor_class") if isinstance(options, dict) else None
    if not isinstance(name, str) or ":" in name:
        return options
    if not (_DOTTED.fullmatch(name) or _has_counterpart(name)):
        raise SettingError(f"Give {name} with its module, as in my_module.{name}.")
    found = reference_to(name) if "." in name else f"{_COUNTERPARTS}:{name}"
    return {**options, "features_extractor_class": found}


def _add_env_kwargs(values: Keyed, more: dict[str, Any]) -> None:
    values["env_kwargs"] = more | checked("env_kwargs", values.get("env_kwargs"), checks.keywords)


def _prepare_game(values: Keyed, env: str) -> None:
    """An Atari game is bare. But our classic protocol stands in for a usual, lone AtariWrapper."""
    wrappers = values.get("env_wrapper", [])
    theirs = [dict(each) for each in wrappers if each["name"] in _ATARI_WRAPPERS]
    if not _is_atari(env):
        if theirs:
            raise SettingError(f"AtariWrapper needs an Atari game, not {env}.")
        return
    protocol: dict[str, Any] = {"protocol": None}
    if theirs and len(wrappers) == 1 and not values.get("vec_env_wrapper"):
        rest = theirs[0]
        kept = {ours: rest.pop(name) for name, ours in _ATARI_OPTIONS.items() if name in rest}
        if all(item in _CLASSIC_PROTOCOL.items() for item in rest.items() if item[0] != "name"):
            protocol = {"protocol": "classic", "frame_stack": values.get("frame_stack", 1), **kept}
            del values["env_wrapper"]
    _add_env_kwargs(values, protocol)


def _stack_frames(values: Keyed) -> None:
    """Outside all wrappers, as Zoo does."""
    if "frame_stack" not in values:
        return
    depth = values.pop("frame_stack")
    if values.get("env_wrapper") or values.get("vec_env_wrapper"):
        stack = {"name": f"{_COUNTERPARTS}:VecFrameStack", "n_stack": depth}
        values["vec_env_wrapper"] = [*values.get("vec_env_wrapper", []), stack]
    else:
        _add_env_kwargs(values, {"frame_stack": depth})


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
