"""Tuned and published settings, from `presets.yaml`."""

import copy
import functools
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollwright import registry
from rollwright.envs.suites.atari import looks_like_atari, protocol_of
from rollwright.envs.suites.dm_control import PREFIX
from rollwright.errors import SettingError, unknown
from rollwright.settings.declaration import Settings
from rollwright.storage import yaml_files

KEYWORD_DICTIONARIES = ("policy_kwargs", "env_kwargs")
"""The settings whose sources are merged key by key."""
_NOT_KEYWORDS = ("steps", "policy", "tasks", "eval_episodes", "eval_every")
_STOCK_GAME = EnvSpec("ALE/Pong-v5")  # stands for any, so that ale-py need not be imported


@functools.cache
def _sections() -> dict[str, str]:
    """The file's text, by algorithm. Parsing all of it would take a tenth of a second."""
    text = resources.files(__package__).joinpath("presets.yaml").read_text(encoding="utf-8")
    return {each.partition(":")[0]: each for each in re.split(r"(?m)^(?=\w)", text)[1:]}


@functools.cache
def _presets(algorithm: str) -> dict[str, dict[str, Any]]:
    own = _sections()[algorithm]
    anchors = [f"&{alias}" for alias in re.findall(r"\*([\w-]+)", own)]
    needed = (
        text for text in _sections().values() if text is own or any(a in text for a in anchors)
    )
    return dict(yaml_files.parse("".join(needed), "presets.yaml")[algorithm])


def family(algorithm: Any) -> str:
    """Whose presets a name or a learner's class takes: its own, or its nearest shipped parent's.

    So a variant is compared with its baseline on equal settings.
    """
    if isinstance(algorithm, str):
        registry.settings_class(algorithm)  # refuses an unknown name
        if (name := registry.canonical(algorithm)) in _sections() or registry.is_regime(name):
            return name
    kind = registry.learner_class(algorithm)
    named = map(registry.name_of, kind.__mro__)
    return next((name for name in named if name in _sections()), kind.__name__)


def names(algorithm: str) -> list[str]:
    """The environments and suites that have a preset for this family."""
    return list(_presets(algorithm)) if algorithm in _sections() else []


def usual(algorithm: str, env: str, env_kwargs: Mapping[str, Any]) -> str:
    """The preset that an environment gets unless another is asked for; or "none"."""
    env = env.rpartition(":")[2]
    candidates = [env]
    if looks_like_atari(env) and protocol_of(_STOCK_GAME, dict(env_kwargs)):
        candidates.append("atari")
    if env.startswith(PREFIX):
        candidates.append("dm_control-pixels" if env_kwargs.get("pixels") else "dm_control")
    return next((name for name in candidates if name in names(algorithm)), "none")


def whole_preset(algorithm: str, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset as a config file would give it, to go beneath the `given` settings.

    It has `steps`, and perhaps `policy`. It includes any `objective` that was given.
    """
    if name not in names(algorithm):
        raise SettingError(unknown(f"{algorithm} preset", name, names(algorithm)))
    values = copy.deepcopy(_presets(algorithm)[name])
    for key in [key for key in values if key.startswith("with_")]:
        dependent = values.pop(key)
        if given.get(key.removeprefix("with_"), True) is not None:
            values |= dependent
    changes, objective = values.pop("objectives", {}), given.get("objective")
    if isinstance(objective, str) and objective in changes:
        values |= changes[objective]
        values["objective"] = {"name": objective, **values["objective"]}
    elif objective is not None:
        values["objective"] = objective
    return values


def preset(algorithm: Any, name: str, *, objective: str | None = None) -> dict[str, Any]:
    """Constructor keywords for an environment id, or for a suite such as "mujoco" or "atari".

    `algorithm` is a name or a learner's class; a subclass of a shipped one gets its parent's.
    With `objective`, a suite includes that surrogate with the values published for the suite.
    """
    shipped = family(algorithm)
    if isinstance(name, str) and (suite := usual(shipped, name, {})) != "none":
        name = suite
    values = whole_preset(shipped, name, {"objective": objective})
    values = overlaid(values, own_defaults(algorithm))
    return {key: value for key, value in values.items() if key not in _NOT_KEYWORDS}


def own_defaults(algorithm: Any) -> dict[str, Any]:
    """Those that a subclass of a shipped learner declares anew, which no preset replaces."""
    if (parent := family(algorithm)) not in _sections() or (
        isinstance(algorithm, str) and registry.canonical(algorithm) == parent
    ):
        return {}
    ours, theirs = registry.learner_class(algorithm), registry.learner_class(parent)
    inherited = theirs.__dataclass_fields__
    return {
        name: default.changed()
        if name == "policy_kwargs" and isinstance(default, Settings)
        else default
        for name, default in ours.defaults().items()
        if name in inherited and ours.__dataclass_fields__[name] is not inherited[name]
    }


def overlaid(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` over `base`; within keyword dictionaries, key by key."""
    merged = {**base, **top}
    for name in KEYWORD_DICTIONARIES:
        if isinstance(base.get(name), Mapping) and isinstance(top.get(name), Mapping) and top[name]:
            merged[name] = {**base[name], **top[name]}
    return merged
