"""From a Gymnasium id to an environment, with clear errors."""

import contextlib
import functools
import importlib
import inspect
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollwright.envs import values
from rollwright.envs.host.wrappers import (
    StackedFrames,
    can_draw,
    is_a,
    is_compiled,
    set_render_mode,
)
from rollwright.envs.suites import atari, catalogue, dm_control
from rollwright.envs.unregistered import unregistered
from rollwright.errors import SettingError, import_extra, missing_extra
from rollwright.settings.declaration import checked

_EXTRAS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}
_WITHOUT_VELOCITY = (
    "CartPoleNoVel-v1",
    "PendulumNoVel-v1",
    "MountainCarNoVel-v0",
    "MountainCarContinuousNoVel-v0",
)


def find_spec(env_id: str) -> EnvSpec:
    """The registration of `Name-v0`, or of `module:Name-v0` once that module is imported."""
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SettingError(f"Cannot import {module!r} for {env_id!r}: {error}.") from error
    if name.startswith(dm_control.PREFIX):
        dm_control.register(name)
    elif catalogue.suite_named(name):
        catalogue.register(name)
    elif atari.looks_like_atari(name):
        import_extra("ale_py", name, "atari")
    elif name in _WITHOUT_VELOCITY and name not in gymnasium.registry:  # unless RL Zoo has done so
        gymnasium.register(name, f"rollwright.envs.classic:{name.partition('-')[0]}")
    elif name not in gymnasium.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # Pong-v4 and the like look like any other id
    if (name := with_version(name)) not in gymnasium.registry:
        raise SettingError(unregistered(name))
    return gymnasium.registry[name]


def with_version(env_id: str) -> str:
    """As in Gymnasium, an id with no version stands for the latest that is registered."""
    if env_id in gymnasium.registry:
        return env_id
    own = [spec for spec in gymnasium.registry.values() if spec.id == f"{env_id}-v{spec.version}"]
    return max(own, key=lambda spec: spec.version or 0).id if own else env_id


def make(spec: EnvSpec, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One environment, prepared for learning if it is Atari's or dm_control's."""
    if spec.id.startswith(dm_control.PREFIX):
        dm_control.register(spec.id)
        return dm_control.make(functools.partial(make_bare, spec), env_kwargs)
    if stacks_frames(spec, env_kwargs):
        depth = checked("frame_stack", env_kwargs.pop("frame_stack"), values.FRAMES)
        return StackedFrames(make(spec, **env_kwargs), depth)
    if atari.is_atari(spec):
        return atari.make(spec, functools.partial(make_bare, spec), env_kwargs)
    return make_bare(spec, **env_kwargs)


def stacks_frames(spec: EnvSpec, env_kwargs: dict[str, Any]) -> bool:
    """Whether `frame_stack` is asked of an environment that has no such argument itself."""
    if "frame_stack" not in env_kwargs:
        return False
    if atari.is_atari(spec):
        return atari.protocol_of(spec, env_kwargs) is None
    try:
        entry: Any = spec.entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    except (gymnasium.error.Error, ImportError):
        return True  # making it will say what is missing
    return "frame_stack" not in inspect.signature(creator).parameters


def make_bare(spec: EnvSpec, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One environment. Gymnasium's own checker is off, since every result is checked anyway."""
    gymnasium.registry.setdefault(spec.id, spec)  # a worker process never saw the registration
    if env_kwargs.get("render_mode") and "mujoco" in str(spec.entry_point).lower():
        dm_control.choose_renderer()
    if atari.is_atari(spec) and isinstance(env_kwargs.get("frameskip"), list):  # as YAML gives it
        env_kwargs["frameskip"] = tuple(env_kwargs["frameskip"])
    limit = limit_of(spec, env_kwargs)
    options = {"disable_env_checker": True, **env_kwargs, "max_episode_steps": limit or -1}
    try:
        env: Any = gymnasium.make(spec, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for package, extra in _EXTRAS.items():
            if str(spec.entry_point).startswith(package):
                raise missing_extra(spec.id, extra) from error
        raise SettingError(f"Cannot make {spec.id}: {error}") from error
    except (gymnasium.error.Error, TypeError) as error:
        raise SettingError(f"Cannot make {spec.id}: {error}") from error
    if env_kwargs.get("max_episode_steps") is not None and is_compiled(env.unwrapped):
        env.unwrapped.max_episode_steps = limit  # or its own would still end episodes
    return env


def make_to_wrap(spec: EnvSpec, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
    """The same, for a user's wrapper. As in SB3, it can give pictures."""
    env = make_bare(spec, **env_kwargs)
    let_draw(env)
    return env


def let_draw(env: Any) -> None:
    """Have an environment that was made with no render mode give pictures, if it can."""
    if env.render_mode is None and can_draw(env.metadata):
        if is_a(env.unwrapped, "MujocoEnv"):
            dm_control.choose_renderer()
        set_render_mode("rgb_array", env)


def limit_of(spec: EnvSpec, env_kwargs: dict[str, Any]) -> int | None:
    """The time limit that was asked for, or else the registration's."""
    given = env_kwargs.get("max_episode_steps")
    return values.episode_steps(spec.max_episode_steps if given is None else given)


def for_whole_frames(env_id: str, env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """These arguments, with any that an id needs to show its screen neither shrunk nor stacked."""
    spec = find_spec(env_id)
    return atari.for_whole_frames(spec, env_kwargs) if atari.is_atari(spec) else env_kwargs


def protocol_of(env_id: str, env_kwargs: dict[str, Any]) -> str | None:
    """The Atari protocol that an id is played under, if any."""
    spec = find_spec(env_id)
    return atari.protocol_of(spec, env_kwargs) if atari.is_atari(spec) else None
