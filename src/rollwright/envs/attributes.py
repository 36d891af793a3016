"""Finding an environment's attributes, beneath any wrappers."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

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
