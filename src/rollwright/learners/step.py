"""Decorators that make a learner's method a named step, which a subclass may override.

A step says what it returns, and that is checked while it is compiled: for the method itself, and
for each override, which needs no decorator. An override that means to return another shape, for
other steps of its own to read, says so with a decorator.

A shape is given as a function of some of the step's arguments, which it takes by their names.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from rollwright.compilation.survey import names_in, origin
from rollwright.errors import SettingError
from rollwright.learners.hooks import naming
from rollwright.settings.agent import AgentSettings

__all__ = ["array", "critic_loss", "instance", "loss", "per_row", "same_networks"]

SHIPPED = {
    *("build_network", "build_networks", "build_actor", "build_critics", "optimizer"),
    *("choose_action", "probabilities", "exploration_rate", "target_action", "combine_critics"),
    *("critic_target", "compute_advantages", "advantage_weights", "actor_objective", "temperature"),
    *("critic_loss", "actor_loss", "policy_loss", "value_loss", "temperature_loss", "model_loss"),
    *("variance_loss", "update_targets", "policy_objective", "search_gradient"),
}
"""The steps of all shipped learners, so that one is not overridden in a learner that lacks it."""

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Shape = Callable[..., tuple[Any, ...]]
_Check = Callable[[Any, dict[str, Any]], str | None]
"""(result, arguments by name) → what it should have been, if it is not."""


def array(shape: _Shape) -> Callable[[_Method], _Method]:
    """It returns floats of this shape; or a tuple of arrays, if this gives a tuple of shapes."""

    def check(result: Any, arguments: dict[str, Any]) -> str | None:
        wanted = _of(shape, arguments)
        if not any(isinstance(each, tuple) for each in wanted):
            return None if _fits(result, wanted) else f"floats of shape {wanted}"
        is_tuple = isinstance(result, tuple) and len(result) == len(wanted)
        fits = is_tuple and all(map(_fits, result, wanted))
        return None if fits else f"a tuple of arrays of shapes {wanted}"

    return functools.partial(_declared, check)


def per_row(method: _Method) -> _Method:
    """It returns a float for each row of its argument `batch`."""
    return array(lambda batch: batch.reward.shape)(method)


def loss(**required: _Shape) -> Callable[[_Method], _Method]:
    """It returns a scalar and a dictionary of metrics: the `required` ones, and any scalars."""

    def check(result: Any, arguments: dict[str, Any]) -> str | None:
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and _fits(result[0], ()) and isinstance(result[1], dict)):
            return "a scalar loss and a dictionary of metrics"
        shapes = {name: _of(shape, arguments) for name, shape in required.items()}
        for name, shape in (dict.fromkeys(result[1], ()) | shapes).items():
            if not _fits(result[1].get(name), shape, jnp.generic):
                return f"a metric {name!r} of shape {shape}"
        return None

    return functools.partial(_declared, check)


def critic_loss(method: _Method) -> _Method:
    """A `loss` whose metric `errors` has one for each row of `batch`. Priorities follow those."""
    return loss(errors=lambda batch: batch.reward.shape[-1:])(method)


def instance(kind: type) -> Callable[[_Method], _Method]:
    """It returns an object of this class."""

    def check(result: Any, arguments: dict[str, Any]) -> str | None:
        return None if isinstance(result, kind) else f"an instance of {kind.__name__}"

    return functools.partial(_declared, check)


def same_networks(method: _Method) -> _Method:
    """It returns networks with the structure and shapes of its argument `networks`."""

    def outline(networks: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(networks)
        return structure, [getattr(leaf, "shape", None) for leaf in leaves]

    def check(result: Any, arguments: dict[str, Any]) -> str | None:
        new, old = outline(result), outline(arguments["networks"])
        return None if new == old else "networks like those that it was given"

    return _declared(check, method)


def _of(shape: _Shape, arguments: dict[str, Any]) -> tuple[Any, ...]:
    return shape(*(arguments[name] for name in inspect.signature(shape).parameters))


def _fits(value: Any, shape: tuple[int, ...], dtype: Any = jnp.floating) -> bool:
    if isinstance(value, int | float):
        return not shape
    return eqx.is_array(value) and value.shape == shape and jnp.issubdtype(value.dtype, dtype)


def _described(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_described, value))})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_described(item)}' for name, item in value.items())}}}"
    return f"{value.dtype} of shape {value.shape}" if eqx.is_array(value) else type(value).__name__


def _declared(check: _Check, method: _Method) -> _Method:
    names = list(inspect.signature(method).parameters)

    def checked(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*positional: Any, **keywords: Any) -> Any:
            name = f"{type(positional[0]).__name__}.{method.__name__}"
            with naming(name):
                result = function(*positional, **keywords)
                wanted = check(result, dict(zip(names, positional, strict=False)) | keywords)
            if wanted is not None:
                raise SettingError(f"{name} must return {wanted}, but gave {_described(result)}.")
            return result

        vars(call)["_checked"] = checked
        return call

    return cast("_Method", checked(method))


def check_overrides(kind: type) -> None:
    """Have a new class's overrides checked like the steps that they replace."""
    steps = {
        name: member._checked
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and hasattr(member, "_checked")
    }
    for name, checked in steps.items():
        member = inspect.getattr_static(kind, name)
        if not inspect.isfunction(member):
            raise SettingError(f"{kind.__name__}.{name} must be a method, with self first.")
        if not hasattr(member, "_checked"):
            setattr(kind, name, checked(member))
    if steps:
        _refuse_unread(kind, list(steps))


def _refuse_unread(kind: type, steps: list[str]) -> None:
    """Refuse what looks like an override or a new default, but would change nothing."""
    functions = [_unwrapped(member) for base in kind.__mro__ for member in vars(base).values()]
    read = {name for each in functions for name in _names_in(each)}
    read_by_user = {name for f in functions if origin(f) != "pure" for name in _names_in(f)}
    settings = {name for base in kind.__bases__ for name in _fields(base)}
    network = _fields(getattr(_fields(kind).get("policy_kwargs"), "type", None))
    for name in sorted(vars(kind).keys() - read_by_user - settings - set(steps)):
        known, advice = steps if _function(kind, name) else settings, None
        if name in AgentSettings.defaults():
            advice = f"Give it to the agent: rw.Agent(..., {name}=...)."
        elif name in network:
            advice = f"Write policy_kwargs = {{{name!r}: ...}}."
        elif name in read:
            continue
        elif meant := difflib.get_close_matches(name, known, 1, 0.9):
            advice = f"Did you mean {meant[0]}?"
        elif name in SHIPPED and known is steps:
            advice = f"That is a step of another learner. This one has: {', '.join(sorted(steps))}."
        if advice:
            raise SettingError(f"Nothing uses {kind.__name__}.{name}. {advice}")


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: field for field in fields}


def _function(kind: type, name: str) -> Any:
    return _unwrapped(getattr(kind, name, None))


def _unwrapped(member: Any) -> Any:
    """The plain function behind a method or a property, if that is what the member is."""
    member = member.fget if isinstance(member, property) else member
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return inspect.unwrap(member) if inspect.isfunction(member) else None


def _names_in(function: Any) -> tuple[str, ...]:
    return names_in(function.__code__).names if inspect.isfunction(function) else ()
