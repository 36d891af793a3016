"""A factory for each environment, with its monitor and its wrapper, as SB3's vectors take them."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.envs import registry, values
from rollwright.envs.base import EnvBatch
from rollwright.envs.host.monitor import Monitor, ScoreMonitor
from rollwright.envs.host.processes import Factory, ProcessEnvs, with_registrations
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.host.wrappers import is_compiled
from rollwright.errors import SettingError, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike

Wrap = Callable[[Any], Any]

_STOCK_PACKAGES = ("rollwright.", "stable_baselines3.")
_START_METHODS = checks.optional(checks.choice("start_method", ["fork", "forkserver", "spawn"]))
_OF_MONITORS = ("allow_early_resets", "reset_keywords", "info_keywords", "override_existing")


def factory_of(env: Any, env_kwargs: Mapping[str, Any]) -> Factory:
    """What makes one Gymnasium environment from an id, a factory or a compiled environment."""
    if isinstance(env, str):
        return functools.partial(registry.make, registry.find_spec(env), **env_kwargs)
    if is_compiled(env) and not env_kwargs:
        return functools.partial(copy.copy, env)
    if callable(env):
        return functools.partial(env, **env_kwargs)
    raise SettingError(f"env_id must be an id or a factory, got {env!r:.60}.")


def wrapped(env: Any, wrap: Wrap) -> Callable[..., Any]:
    """A factory that takes `env_kwargs`."""
    make = _bare(env)
    return lambda **env_kwargs: wrap(make(**env_kwargs))


def monitored(
    env: Any,
    env_kwargs: Mapping[str, Any],
    wrap: Wrap | None,
    ranks: range,
    folder: PathLike | None,
    monitor_kwargs: Mapping[str, Any],
) -> list[Factory]:
    """One for each rank, which names its file. The monitor lies within the wrapper."""
    for name in monitor_kwargs:
        if name not in _OF_MONITORS:
            raise SettingError(unknown("key of monitor_kwargs", name, _OF_MONITORS))
    make = factory_of(_bare(env) if wrap else env, env_kwargs)
    kind = ScoreMonitor if isinstance(env, str) else Monitor

    def factory(rank: int) -> Factory:
        path = None if folder is None else monitor_path(folder, rank)
        monitor: Wrap = functools.partial(kind, filename=path, **monitor_kwargs)
        return lambda: wrap(monitor(make())) if wrap else monitor(make())

    return list(map(factory, ranks))


def monitor_path(folder: PathLike, rank: int) -> Path:
    """SB3's name for the file of one copy."""
    return Path(folder, f"{rank}.{Monitor.EXT}")


def _bare(env: Any) -> Any:
    """A wrapper may be the one for Atari, so an id's environment is not prepared for it."""
    if isinstance(env, str):
        return functools.partial(registry.make_to_wrap, registry.find_spec(env))
    return env if callable(env) else factory_of(env, {})


def open_separately(factories: Sequence[Factory], backend: str) -> EnvBatch:
    """One environment from each factory: in this process, or each in a worker of its own."""
    if not (isinstance(factories, list | tuple) and factories and all(map(callable, factories))):
        raise SettingError(
            "env_fns must be a list of functions that each make an environment, such as "
            f"[lambda: env], got {factories!r:.60}."
        )
    if backend == "subprocess":
        count = checked("n_envs", len(factories), values.PROCESSES)
        return ProcessEnvs(with_registrations(factories), count)
    if backend not in ("auto", "gymnasium"):
        raise SettingError(
            f'A Monitor needs backend="auto", "gymnasium" or "subprocess", got {backend!r}.'
        )
    return SerialEnvs([make() for make in factories])


def check_start_method(start_method: str | None) -> None:
    """Each of SB3's gives the same here: a fresh interpreter, which is safe beside JAX."""
    checked("start_method", start_method, _START_METHODS)


def backend_for(kind: Any, arguments: dict[str, Any], backend: str) -> str | None:
    """What stands for this `vec_env_cls`; None if it is the user's own."""
    name = "DummyVecEnv" if kind is None else getattr(kind, "__name__", None)
    is_stock = kind is None or getattr(kind, "__module__", "").startswith(_STOCK_PACKAGES)
    if not (is_stock and name in ("DummyVecEnv", "SubprocVecEnv")):
        if not callable(kind) or backend != "auto":
            raise SettingError(f"vec_env_cls must be a class, in place of backend, got {kind!r}.")
        return None
    if name == "SubprocVecEnv":
        check_start_method(arguments.pop("start_method", None))
        if backend not in ("auto", "subprocess"):
            raise SettingError(f"Give one of vec_env_cls=SubprocVecEnv and backend={backend!r}.")
        backend = "subprocess"
    if arguments:
        raise SettingError(f"vec_env_kwargs has {min(arguments)!r}, which {name} does not take.")
    return backend
