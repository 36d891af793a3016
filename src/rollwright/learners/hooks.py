"""Calling a user's function while it is being compiled."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rollwright.compilation.sharing import hook
from rollwright.errors import RollwrightError, SettingError

_TRACING = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """A block that runs a user's code, whose errors say that they came from `name`."""
    try:
        yield
    except RollwrightError:
        raise
    except Exception as error:
        problem = f"{name} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if isinstance(error, _TRACING):
            problem += " It is compiled: use jax.numpy, and jnp.where in place of if."
        raise SettingError(problem) from error


def call_named(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, and name it if it fails."""
    with naming(name):
        return function(*arguments)


def _call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with naming(name):
        result = function(*arguments)
        jax.tree.map(jax.typeof, result)  # here, where an error can name it
        return result


def call_hook(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function that a user gave as the setting `name`, from within an update.

    An error names the setting, and a change to a float that the function reads compiles nothing.
    """
    return hook(function, functools.partial(_call, name), *arguments)


def call_extra_loss(
    function: Callable[..., Any], networks: Any, batch: Any
) -> tuple[Array, dict[str, Array]]:
    """The user's loss, and its metrics with itself among them."""
    result = call_hook("extra_loss", function, networks, batch)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise SettingError("extra_loss must return a scalar and a dictionary of metrics.")
    for name, value in {"its loss": result[0], **result[1]}.items():
        if jnp.shape(value) != ():
            raise SettingError(
                f"extra_loss must give scalars, but {name} has shape {jnp.shape(value)}."
            )
    loss, metrics = jax.tree.map(jnp.float32, result)
    return loss, {"extra_loss": loss, **metrics}
