"""Reaching through wrappers and vectors, to the attributes and the calls of what is inside."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

_WRAPPED = ("env", "joint")  # what wrappers and seats call the environment within
_MOST_NUMBERS = 256  # in an array that counts as a parameter


def layers(env: Any) -> Iterator[Any]:
    """An environment, and then each one that it wraps."""
    yield env
    for inner in (vars(env).get(name) for name in _WRAPPED):
        if isinstance(inner, gymnasium.Env):
            yield from layers(inner)


def parameters(env: Any) -> dict[str, Any]:
    """Copies of its numbers, texts and small arrays. An outer layer's hide an inner one's."""
    return {
        name: copy.copy(value)
        for layer in reversed(list(layers(env)))
        for name, value in vars(layer).items()
        if _is_parameter(value)
    }


def _is_parameter(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_NUMBERS and all(map(np.isscalar, value))
    if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "size"):
        return value.size <= _MOST_NUMBERS and value.dtype.kind in "biuf"
    return isinstance(value, int | float | str)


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


_WAYS_TO_ADVANCE = ("reset", "step", "step_wait", "send")  # Gymnasium's, SB3's and EnvPool's


class Hook:
    """While installed, a call of `owner.name(...)` goes to `function(method, ...)`.

    It steps aside for the length of the call, so the owner never sees it among its attributes.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._name, self._function = owner, name, function
        self.is_wanted = True
        """Whether to come back after a call."""

    def install(self) -> None:
        attributes = self._owner.__dict__
        self._method, self._hidden = getattr(self._owner, self._name), attributes.get(self._name)
        attributes[self._name] = self

    def remove(self) -> bool:
        """Whether it was there to remove."""
        attributes = self._owner.__dict__
        if attributes.get(self._name) is not self:
            return False
        if self._hidden is None:
            del attributes[self._name]
        else:
            attributes[self._name] = self._hidden
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_there = self.remove()
        try:
            return self._function(self._method, *args, **kwargs)
        finally:
            if was_there and self.is_wanted:
                self._owner.__dict__[self._name] = self


class _Once(Hook):
    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name, self._note)

    def install(self) -> None:
        if isinstance(earlier := vars(self._owner).get(self._name), _Once):
            earlier.is_wanted = False  # whoever arms has had a turn since
            earlier.remove()
        super().install()

    def _note(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_wanted = False
        return method(*args, **kwargs)


class Tripwire:
    """Tells whether anyone has stepped or reset some environments while it was armed."""

    def __init__(self, sources: Iterable[Any]) -> None:
        self._methods = [
            (source, name)
            for source in sources
            for name in _WAYS_TO_ADVANCE
            if hasattr(source, "__dict__") and hasattr(type(source), name)
        ]
        self._hooks: list[Hook] = []

    @property
    def is_tripped(self) -> bool:
        return not all(hook.is_wanted for hook in self._hooks)

    def arm(self) -> None:
        self._hooks = [_Once(source, name) for source, name in self._methods]
        for hook in self._hooks:
            hook.install()

    def disarm(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
