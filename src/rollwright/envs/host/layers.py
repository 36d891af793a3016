"""The layers of a wrapped environment or vector, and the environments inside a vector."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

_VISITOR = "rollwright_visitor"


def layers_of(env: Any) -> list[Any]:
    """An environment, a vector or SB3's `VecEnv`, and all that it wraps, from the outside in."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return [env, *layers_of(env.env)]
    inner = getattr(env, "__dict__", {}).get("venv")
    return [env, *layers_of(inner)] if hasattr(inner, "step_wait") else [env]


def attribute(env: Any, name: str, *default: Any) -> Any:
    """`getattr`, through Gymnasium's wrappers."""
    if isinstance(env, gymnasium.Wrapper) and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, *default)


def innermost(env: Any) -> list[Any]:
    """The layer that every step reaches, unless there is none that may be touched."""
    return [layer for layer in layers_of(env) if not is_compiled(layer)][-1:]


def is_compiled(env: Any) -> bool:
    """Whether this is a `CompiledEnv`, asked without JAX. Its attributes must be left alone."""
    return hasattr(type(env), "legal_actions") and hasattr(type(env), "_variables")


def is_a(env: Any, class_name: str) -> bool:
    """`isinstance`, for a library that may not be installed."""
    return any(kind.__name__ == class_name for kind in type(env).__mro__)


def local_envs(vector: Any) -> list[Any]:
    """The environments that a vector steps in this process."""
    base = layers_of(vector)[-1]
    return list(base.envs) if isinstance(base, SyncVectorEnv) or is_a(base, "DummyVecEnv") else []


def visit_workers(vector: Any, function: Callable[[Any], Any]) -> list[Any]:
    """`function(env)` in each worker process of Gymnasium's or SB3's vector, if it has any."""
    base = layers_of(vector)[-1]
    if isinstance(base, AsyncVectorEnv):
        base.set_attr(_VISITOR, _visit)
        return list(base.call(_VISITOR, function))
    if is_a(base, "SubprocVecEnv"):
        base.set_attr(_VISITOR, _visit)
        return list(base.env_method(_VISITOR, function))
    return []


def _visit(function: Callable[[Any], Any]) -> Any:
    # Those workers only call an environment's attributes, which are not told whose they are.
    frame: Any = inspect.currentframe()
    held = frame.f_back.f_locals.values()
    env = next(value for value in held if isinstance(value, gymnasium.Env))
    return function(env)
