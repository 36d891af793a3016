"""What the adapters of the compiled suites share."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.errors import SpaceError

Importer = Callable[[str], ModuleType]
"""Imports a module of a suite, or says which extra has it."""

NO_LIMIT = 2**31 - 1


def as_limit(steps: int | None) -> int:
    """A value of `max_episode_steps`, as a suite counts."""
    return NO_LIMIT if steps is None or steps == -1 else steps


def raw(key: PRNGKeyArray) -> Array:
    """A key as two words. Several suites mix theirs with `jax.random.PRNGKey(0)`."""
    return jax.random.key_data(key)


def shapes_from(function: Callable[[PRNGKeyArray], Any]) -> Any:
    """Those of what a function of a key gives. Nothing is computed."""
    return jax.eval_shape(lambda words: function(jax.random.wrap_key_data(words)), _WORDS)


_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


def boxes_like(shapes: Any) -> spaces.Space[Any]:
    """A space for observations like these. What suites declare is often wrong, or missing."""
    if isinstance(shapes, Mapping):
        return spaces.Dict({name: boxes_like(part) for name, part in shapes.items()})
    low, high = (0, 1) if shapes.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, shapes.shape, np.float32)


def to_gymnasium(space: Any) -> spaces.Space[Any]:
    """A space of gymnax's, or of a suite that has copied those."""
    match type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(np.asarray(space.num_categories))
        case "Box":
            shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
            low, high = (np.broadcast_to(np.float32(end), shape) for end in (space.low, space.high))
            return spaces.Box(low, high, shape, np.float32)
        case "Dict":
            return spaces.Dict({name: to_gymnasium(part) for name, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(to_gymnasium, space.spaces))
    raise SpaceError(f"{type(space).__module__}'s {type(space).__name__} space is not supported.")


def layers(env: Any, inner: str) -> Iterator[Any]:
    """An environment, and then each that it holds in the attribute `inner`."""
    while env is not None:
        yield env
        env = vars(env).get(inner)


def refuse_wrappers(env: Any, inner: str, *names: str) -> None:
    """Refuse wrappers whose names hold one of these, which reset or batch by themselves."""
    for kind in map(type, layers(env, inner)):
        if any(name in kind.__name__ for name in names):
            raise SpaceError(
                f"{kind.__name__} cannot be used: an agent resets, batches and logs by itself. "
                "Pass the environment without it."
            )


def with_attribute(env: Any, inner: str, name: str, value: Any) -> Any:
    """A shallow copy, in which every layer that has this attribute has another value."""
    other = object.__new__(type(env))  # `copy.copy` recurses for ever in a wrapper's `__getattr__`
    vars(other).update(vars(env))
    if name in vars(env):
        vars(other)[name] = value
    if vars(env).get(inner) is not None:
        vars(other)[inner] = with_attribute(vars(env)[inner], inner, name, value)
    return other


def numbers_in(info: Mapping[str, Any]) -> dict[str, Array]:
    """The entries of a suite's info that are single arrays."""
    return {
        name: jnp.asarray(value)
        for name, value in info.items()
        if isinstance(value, jax.Array | np.ndarray | int | float)
    }
