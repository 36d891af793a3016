"""Objects whose methods are compiled, as they stand whenever they are used."""

import copy
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import gymnasium
import jax
import numpy as np

from rollwright.compilation import graphs, sharing
from rollwright.compilation.graphs import Traced
from rollwright.compilation.survey import Same, Survey
from rollwright.errors import EnvError
from rollwright.maths.layout import Layout
from rollwright.settings.hyperparameters import Static

Variables = dict[str, Any]

_NOT_DYNAMICS = {"_episode", "_np_random", "_np_random_seed", "spec", "render_mode"}
_NUMBERS = (numbers.Number, jax.Array)


class Traceable:
    """Splits a plain object into arrays and the rest, as `eqx.partition` splits a module.

    Attributes that hold JAX arrays, its variables, are inputs of the compiled code. A change in
    anything else has the methods traced again, and compiles nothing if only their numbers differ.
    """

    def _variables(self) -> Variables:
        """Those arrays by attribute, with those of any `Traceable` within."""
        return {
            name: value._variables() if isinstance(value, Traceable) else value
            for name, value in self._dynamics().items()
            if isinstance(value, Traceable) or _is_arrays(value)
        }

    def _given(self, variables: Variables) -> Self:
        """A copy with other arrays, which may be traced."""
        other = copy.copy(self)
        for name, value in variables.items():
            held = getattr(self, name)
            vars(other)[name] = held._given(value) if isinstance(held, Traceable) else value
        return other

    def _trace(self, function: Callable[..., Any], *arguments: Any) -> Traced:
        """Of `function(self, *arguments)`. The graph takes the variables in place of `self`."""

        def call(variables: Variables, *arguments: Any) -> Any:
            copied = self._given(variables)
            before = {(id(owner), name): value for owner, name, value in copied._numbers()}
            result = function(copied, *arguments)
            for owner, name, value in copied._numbers():
                earlier = before.get((id(owner), name), getattr(type(owner), name, None))
                if isinstance(earlier, _NUMBERS) and not _is_same(earlier, value):
                    raise EnvError(
                        f"{type(owner).__name__}.{name} is assigned within a compiled method, "
                        "where that has no effect",
                        detail="Keep what changes from step to step in the state.",
                    )
            return result

        identity = (Same(self), self._frozen())
        return graphs.trace(call, self._variables(), *arguments, identity=identity)

    def _current(self, build: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """`build(self, *arguments)`, a tuple with traces in it. It is built anew only if anything
        has changed that the methods could read."""

        def survey() -> Survey:
            return Survey([self._outline(), *arguments])

        def traces(built: tuple[Any, ...]) -> list[Traced]:
            return [each for each in built if isinstance(each, Traced)]

        now = survey()
        held = _holder(build, now.key, sharing.configuration())
        if not (held and held[1].covers(now) and held[2] in (None, Same(self))):
            built, warranty = sharing.warranted(
                type(self).__name__,
                survey,
                lambda: build(self, *arguments),
                lambda built: [each.numbers() for each in traces(built)],
            )
            calls_back = any(each.graph.outline.has_callbacks for each in traces(built))
            held = _holder(build, warranty.survey.key, sharing.configuration())
            held[:] = built, warranty, Same(self) if calls_back else None
        return held[0]

    def _frozen(self, *, whole: bool = False) -> Static[Self]:
        """A copy to compile, equal to any other with equal constants; or `whole`, equal arrays."""
        variables = self._variables()
        arrays = [np.asarray(array) for array in jax.tree.leaves(variables)] if whole else None
        return Static(self._given(variables), (self._constants(), arrays))

    def _nested_classes(self) -> str:
        """Its class's name, and those of environments within. Saved episodes need the same."""
        held = (each for each in self._dynamics().values() if hasattr(each, "action_space"))
        inner = (
            e._nested_classes() if isinstance(e, Traceable) else type(e).__name__ for e in held
        )
        return "/".join([type(self).__name__, *inner])

    def _dynamics(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_DYNAMICS}

    def _numbers(self) -> Iterator[tuple["Traceable", str, Any]]:
        for name, value in self._dynamics().items():
            if isinstance(value, Traceable):
                yield from value._numbers()
            elif isinstance(value, _NUMBERS):
                yield self, name, value

    def _outline(self) -> Any:
        """Its class and attributes, with only the shapes of its variables."""

        def outline(value: Any) -> Any:
            if isinstance(value, Traceable):
                return value._outline()
            if not _is_arrays(value):
                return value
            arrays, structure = jax.tree.flatten(value)
            return structure, repr([(a.shape, a.dtype, a.weak_type) for a in arrays])

        held = self._dynamics().items()
        return type(self), {name: outline(value) for name, value in held if name != "metadata"}

    def _constants(self) -> Any:
        def constant(name: str, value: Any) -> Any:
            if isinstance(value, Traceable):
                return value._constants()
            if isinstance(value, gymnasium.Space):
                return Layout(value, name.removesuffix("_space"))
            return jax.Array if _is_arrays(value) else value

        return type(self), {name: constant(name, item) for name, item in self._dynamics().items()}


@functools.lru_cache(maxsize=256)
def _holder(*key: Hashable) -> list[Any]:
    return []


def _is_same(earlier: Any, value: Any) -> bool:
    are_plain = isinstance(earlier, numbers.Number) and isinstance(value, numbers.Number)
    return earlier is value or (are_plain and earlier == value)


def _is_arrays(value: Any) -> bool:
    if isinstance(value, numbers.Number | str | gymnasium.Space):  # the usual, told quickly
        return False
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)
