"""Reaching through wrappers and vectors: to the attributes, calls and frames of what is inside."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation

from rollwright.errors import SpaceError
from rollwright.maths.layout import Leaf

_WRAPPED = ("env", "joint")  # what wrappers and seats call the environment within
_HELD = ("game", "env", "_env", "aec_env")  # and what adapters and their packages call it
_ADAPTERS = ("rollwright.envs.games.", "rollwright.envs.suites.")
GET, SET, HAS = "get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr"
_VISITOR = "rollwright_visitor"
_MOST_NUMBERS = 256  # in an array that counts as a parameter


def layers(env: Any) -> Iterator[Any]:
    """An environment, and then each one that it wraps."""
    yield env
    for inner in (vars(env).get(name) for name in _WRAPPED):
        if isinstance(inner, gymnasium.Env):
            yield from layers(inner)


def _held(env: Any) -> Iterator[Any]:
    """The layers of any game, or suite's environment, that one of our adapters has within it."""
    inner = list(layers(env))[-1]
    if any(kind.__module__.startswith(_ADAPTERS) for kind in type(inner).__mro__):
        while found := [each for name in _HELD if (each := vars(inner).get(name)) is not None]:
            if not hasattr(inner := found[0], "__dict__"):
                return
            yield inner


def adapted_member(env: Any, name: str, *args: Any) -> Any:
    """What a call of this name reaches within an adapter; None if it stops at an outer layer."""
    attribute = args[0] if name in (GET, SET, HAS) and args else name
    owners = (e for e in _held(env) if attribute in vars(e) or hasattr(type(e), attribute))
    if (owner := next(owners, None)) is None or any(hasattr(e, attribute) for e in layers(env)):
        return None

    def assign(name: str, value: Any, *, force: bool = True) -> bool:
        setattr(owner, name, value)
        return True

    def member(*args: Any, **kwargs: Any) -> Any:
        found = getattr(owner, name)
        return found(*args, **kwargs) if callable(found) else found

    ways = {GET: functools.partial(getattr, owner), SET: assign, HAS: lambda name: True}
    return ways.get(name, member)


def parameters(env: Any) -> dict[str, Any]:
    """Copies of its numbers, texts and small arrays. An outer layer's hide an inner one's."""
    return {
        name: copy.copy(value)
        for layer in reversed([*layers(env), *_held(env)])
        for name, value in vars(layer).items()
        if _is_parameter(value)
    }


def _is_parameter(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_NUMBERS and all(map(np.isscalar, value))
    if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "size"):
        return value.size <= _MOST_NUMBERS and value.dtype.kind in "biuf"
    return isinstance(value, int | float | str)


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


def can_draw(metadata: Mapping[str, Any]) -> bool:
    """Whether an environment says that it can give pictures."""
    return "rgb_array" in metadata.get("render_modes", ())


def set_render_mode(mode: str | None, env: Any) -> None:
    """In the layer that holds it. Gymnasium's wrappers only show that of what they wrap."""
    for layer in layers_of(env):
        if getattr(getattr(type(layer), "render_mode", None), "fset", True) is not None:
            layer.render_mode = mode
            return


def lies_in(wrapper_class: type, env: Any) -> bool:
    """Whether an environment has such a wrapper. Our `Monitor` and SB3's stand for each other."""
    if wrapper_class.__name__ == "Monitor":
        return any(is_a(layer, "Monitor") for layer in layers(env))
    return any(isinstance(layer, wrapper_class) for layer in layers(env))


def batch_within(vector: Any) -> Any:
    """The `EnvBatch` beneath a vector's wrappers, if they lie around our own `VecEnv`."""
    batch = getattr(layers_of(vector)[-1], "__dict__", {}).get("_batch")
    return batch if is_a(batch, "EnvBatch") else None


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


# Watching calls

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
        if type(earlier := self._owner.__dict__.get(self._name)) is _Once:
            earlier.is_wanted = False  # whoever arms has had a turn since
            earlier.remove()
        Hook.install(self)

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
        self._spares: list[Hook] = []
        """Those that came off whole. A callback at each step has them put back at each step."""

    @property
    def is_tripped(self) -> bool:
        for hook in self._hooks:  # noqa: SIM110 - a generator takes twice as long
            if not hook.is_wanted:
                return True
        return False

    def arm(self) -> None:
        self._hooks, self._spares = self._spares or [_Once(*each) for each in self._methods], []
        for hook in self._hooks:
            hook.install()

    def disarm(self) -> None:
        hooks, self._hooks, are_whole = self._hooks, [], True
        for hook in reversed(hooks):
            are_whole &= hook.remove() and hook.is_wanted
        if hooks and are_whole:
            self._spares = hooks


# Stacked frames, which a replay stores once each


class Stacking(NamedTuple):
    """How many frames an observation holds, oldest first."""

    depth: int = 1
    last: bool | None = None
    """Whether they lie along the last axis, not the first. None takes an image's channels."""

    def is_last(self, leaf: Leaf) -> bool:
        """Along which end of this leaf's axes the frames lie."""
        if self.last is not None:
            return self.last
        return len(leaf.shape) == 3 and leaf.shape[0] >= leaf.shape[2]


class StackedFrames(gymnasium.ObservationWrapper[Any, Any, Any]):
    """SB3's `VecFrameStack`: along an image's channels or else the last axis, padded with zeros."""

    def __init__(self, env: gymnasium.Env[Any, Any], depth: int) -> None:
        space = env.observation_space
        if not (isinstance(space, Box) and space.shape):
            raise SpaceError(f"frame_stack needs Box observations, not {space}.")
        super().__init__(FrameStackObservation(env, depth, padding_type="zero"))
        is_first = len(space.shape) == 3 and space.shape[0] < space.shape[2]
        self.stacking, self._axis = Stacking(depth, not is_first), 0 if is_first else -1
        low, high = (self.observation([bound] * depth) for bound in (space.low, space.high))
        self.observation_space = Box(low, high, dtype=low.dtype)

    def observation(self, observation: Any) -> Any:
        return np.concatenate(observation, self._axis)


def stacking_of(env: Any) -> Stacking:
    """What the wrappers of a Gymnasium environment, a vector or an SB3 `VecEnv` say."""
    while env is not None:
        attributes, name = getattr(env, "__dict__", {}), type(env).__name__
        if isinstance(attributes.get("stacking"), Stacking):
            return env.stacking
        if isinstance(env, FrameStackObservation):
            return Stacking(env.stack_size, last=False)
        if name == "VecFrameStack":
            first = getattr(env.stacked_obs, "channels_first", None)  # a Dict has one for each
            return Stacking(env.stacked_obs.n_stack, None if first is None else not first)
        if name == "AtariVectorEnv":
            return Stacking(env.single_observation_space.shape[0], last=False)
        if is_a(attributes.get("_batch"), "EnvBatch"):
            return env._batch.stacking
        if name in ("SyncVectorEnv", "DummyVecEnv"):
            return stacking_of(env.envs[0])
        env = attributes.get("env", attributes.get("venv"))
    return Stacking()
