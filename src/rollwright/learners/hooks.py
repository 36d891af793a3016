"""Calling a user's function while it is being compiled."""

from collections.abc import Callable
from typing import Any

import jax

from rollwright.errors import RollwrightError, SettingError

_TRACING = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def call_hook(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and name the argument that it came in by if it fails."""
    try:
        return function(*arguments)
    except RollwrightError:
        raise
    except Exception as error:
        problem = f"{name} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if isinstance(error, _TRACING):
            problem += " It is compiled: use jax.numpy, and jnp.where in place of if."
        raise SettingError(problem) from error
