"""From a Gymnasium id to an environment, with clear errors."""

import importlib
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollwright.errors import SettingError, missing_extra, unknown

_EXTRAS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}


def find_spec(env_id: str) -> EnvSpec:
    """The registration of `Name-v0`, or of `module:Name-v0` once that module is imported."""
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SettingError(f"Cannot import {module!r} for {env_id!r}: {error}.") from error
    if name not in gymnasium.registry:
        raise SettingError(unknown("environment", name, gymnasium.registry))
    return gymnasium.registry[name]


def make(spec: EnvSpec, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One environment. Gymnasium's own checker is off, since every result is checked anyway."""
    gymnasium.registry.setdefault(spec.id, spec)  # a worker process never saw the registration
    try:
        return gymnasium.make(spec.id, **{"disable_env_checker": True, **env_kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for package, extra in _EXTRAS.items():
            if str(spec.entry_point).startswith(package):
                raise missing_extra(spec.id, extra) from error
        raise SettingError(f"Cannot make {spec.id}: {error}") from error
    except (gymnasium.error.Error, TypeError) as error:
        raise SettingError(f"Cannot make {spec.id}: {error}") from error
