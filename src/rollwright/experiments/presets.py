"""Tuned and published settings, from `presets.yaml`."""

import copy
import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollwright.envs.suites.atari import looks_like_atari, protocol_of
from rollwright.envs.suites.dm_control import PREFIX
from rollwright.errors import SettingError, unknown
from rollwright.settings.algorithms import canonical
from rollwright.storage import yaml_files

_NOT_KEYWORDS = ("steps", "policy", "tasks", "eval_episodes", "eval_every")
_STOCK_GAME = EnvSpec("ALE/Pong-v5")  # stands for any, so that ale-py need not be imported


@functools.cache
def _all() -> dict[str, dict[str, dict[str, Any]]]:
    text = resources.files(__package__).joinpath("presets.yaml").read_text(encoding="utf-8")
    return dict(yaml_files.parse(text, "presets.yaml"))


def names(algorithm: str) -> list[str]:
    """The environments and suites that have a preset for this algorithm."""
    if algorithm not in _all():
        raise SettingError(unknown("algorithm", algorithm, _all()))
    return list(_all()[algorithm])


def usual(algorithm: str, env: str, env_kwargs: Mapping[str, Any]) -> str:
    """The preset that an environment gets unless another is asked for; or "none"."""
    env = env.rpartition(":")[2]
    candidates = [env]
    if looks_like_atari(env) and protocol_of(_STOCK_GAME, dict(env_kwargs)):
        candidates.append("atari")
    if env.startswith(PREFIX):
        candidates.append("dm_control-pixels" if env_kwargs.get("pixels") else "dm_control")
    return next((name for name in candidates if name in names(algorithm)), "none")


def whole_preset(algorithm: str, name: str, objective: Any = None) -> dict[str, Any]:
    """A preset as a config file would give it: with `steps`, and perhaps `policy`."""
    if name not in names(algorithm):
        raise SettingError(unknown(f"{algorithm} preset", name, names(algorithm)))
    values = copy.deepcopy(_all()[algorithm][name])
    changes = values.pop("objectives", {})
    if isinstance(objective, str) and objective in changes:
        values |= changes[objective]
        values["objective"] = {"name": objective, **values["objective"]}
    elif objective is not None:
        values["objective"] = objective
    return values


def preset(algorithm: str, name: str, *, objective: str | None = None) -> dict[str, Any]:
    """Constructor keywords for an environment id, or for a suite such as "mujoco" or "atari".

    With `objective`, a suite includes that surrogate with the values published for the suite.
    """
    values = whole_preset(canonical(algorithm), name, objective)
    return {key: value for key, value in values.items() if key not in _NOT_KEYWORDS}
