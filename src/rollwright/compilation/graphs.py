"""What a function computes, apart from the numbers in it."""

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array, UInt32

Words = UInt32[Array | np.ndarray, " words"]
"""Numbers of 32 bits, whatever their types."""

_MOST_LIFTED = 256  # numbers in an array; a larger one stays a constant
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_UNCOMPUTED = {"name", "debug_info", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
"""Parameters that make no difference to an operation's result."""

is_inside = contextvars.ContextVar("is_inside", default=False)
"""Whether a graph is being traced, which then takes in all the code that it calls."""


class Outline:
    """Equal for traces of the same operations on the same constants."""

    def __init__(self, closed: core.ClosedJaxpr, *, callbacks: bool = True) -> None:
        self.size = 0
        """How many operations."""
        self.has_callbacks = False
        self._tells_callbacks, self._constants = callbacks, hashlib.sha256()
        self._known: dict[int, int] = {}
        self._steps: list[Hashable] = []
        self._add(closed)
        self.constants = self._constants.digest()
        self._key = (self.constants, *self._steps)
        self._hash = hash(self._key)
        del self._constants, self._known, self._steps

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Outline) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def _add(self, closed: Any) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        places: dict[core.Var, int] = {}

        def defined(variables: Sequence[Any]) -> tuple[Any, ...]:
            for variable in variables:
                places[variable] = len(places)
            return tuple(variable.aval for variable in variables)

        def used(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                self._constant(atom.val) if isinstance(atom, core.Literal) else places[atom]
                for atom in atoms
            )

        constants = tuple(map(self._constant, getattr(closed, "consts", ())))
        self._steps.append((constants, defined([*jaxpr.constvars, *jaxpr.invars])))
        for step in jaxpr.eqns:
            parameters = tuple(self._parameter(*each) for each in step.params.items())
            self._steps.append(
                (step.primitive, parameters, used(step.invars), defined(step.outvars))
            )
        self._steps.append(used(jaxpr.outvars))
        self.size += len(jaxpr.eqns)

    def _constant(self, value: Any) -> Hashable:
        is_key = jax.numpy.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval() if is_key else contextlib.nullcontext():
            self._constants.update(
                np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
            )
        return jax.typeof(value)

    def _parameter(self, name: str, value: Any) -> Hashable:
        self.has_callbacks |= name == "callback"
        if name in _UNCOMPUTED or (name == "callback" and not self._tells_callbacks):
            return None
        if isinstance(value, tuple | list):
            return tuple(self._parameter(name, each) for each in value)
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = len(self._known)
            self._add(value)
        return self._known[id(value)]


class Graph:
    """A traced function whose numbers are its first argument. Equal graphs compute the same."""

    def __init__(self, closed: core.ClosedJaxpr, results: Any, identity: Hashable) -> None:
        self._closed, self._results = closed, jax.tree.structure(results)
        self.results = results
        """Their shapes."""
        self.outline = Outline(closed, callbacks=False)
        self._key = (self.outline, self._results, identity if self.outline.has_callbacks else None)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self.outline)

    def __call__(self, words: Words, *arguments: Any) -> Any:
        """Inside compiled code: the function's result, with these numbers."""
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if is_input(leaf)]
        inputs, numbers, start = self._closed.in_avals, [], 0
        for kind in inputs[: len(inputs) - len(arrays)]:
            bits, start = words[start : start + kind.size], start + kind.size
            numbers.append(jax.lax.bitcast_convert_type(bits, kind.dtype).reshape(kind.shape))
        return jax.tree.unflatten(self._results, core.jaxpr_as_fun(self._closed)(*numbers, *arrays))


class Traced(NamedTuple):
    """A function as it is now."""

    graph: Graph
    words: Words

    def numbers(self) -> tuple[bytes, bytes]:
        """Equal for traces that hold the same numbers."""
        return self.graph.outline.constants, self.words.tobytes()


def is_input(leaf: Any) -> bool:
    """Whether this part of an argument is traced."""
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def shapes_of(tree: Any) -> Any:
    """With the shape and type of each array in its place."""

    def shape(leaf: Any) -> Any:
        kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    return jax.tree.map(lambda leaf: shape(leaf) if is_input(leaf) else leaf, tree)


def trace(function: Callable[..., Any], *arguments: Any, identity: Hashable = None) -> Traced:
    """What `function` computes now, on arguments like these.

    Graphs that call back into Python are equal only if their `identity` is.
    """
    leaves, structure = jax.tree.flatten(shapes_of(arguments))

    def on_arrays(*arrays: Any) -> Any:  # a new function each time, of which JAX has no trace
        given = iter(arrays)
        return function(
            *jax.tree.unflatten(structure, [next(given) if is_input(x) else x for x in leaves])
        )

    outside = is_inside.set(True)
    try:
        closed, results = jax.make_jaxpr(on_arrays, return_shape=True)(*filter(is_input, leaves))
    finally:
        is_inside.reset(outside)
    lifted, words = _lifted(closed)
    return Traced(Graph(lifted, results, identity), words)


def _lifted(closed: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, Words]:
    """With floats and thresholds as inputs. Other integers stay: XLA indexes faster by them."""
    variables, words = [], [np.zeros(0, np.uint32)]

    def lift(variable: Any, value: Any, kinds: Sequence[Any] = (np.float32,)) -> bool:
        kind = variable.aval
        if is_number := kind.dtype in kinds and kind.size <= _MOST_LIFTED:
            variables.append(variable)
            words.append(np.asarray(value, kind.dtype).ravel().view(np.uint32))
        return is_number

    def replaced(atoms: Sequence[Any], *, compared: bool = False) -> list[Any]:
        is_threshold = compared and not all(isinstance(atom, core.Literal) for atom in atoms)
        kinds = (np.float32, np.int32) if is_threshold else (np.float32,)
        return [
            variables[-1]
            if isinstance(atom, core.Literal) and lift(core.Var(atom.aval), atom.val, kinds)
            else atom
            for atom in atoms
        ]

    jaxpr = closed.jaxpr
    kept = [pair for pair in zip(jaxpr.constvars, closed.consts, strict=True) if not lift(*pair)]
    steps = [
        step.replace(invars=replaced(step.invars, compared=step.primitive.name in _COMPARISONS))
        for step in jaxpr.eqns
    ]
    results = replaced(jaxpr.outvars)
    jaxpr = jaxpr.replace(
        constvars=[variable for variable, _ in kept],
        invars=[*variables, *jaxpr.invars],
        outvars=results,
        eqns=steps,
    )
    return core.ClosedJaxpr(jaxpr, [value for _, value in kept]), np.concatenate(words)
