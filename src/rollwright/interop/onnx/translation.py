"""From a JAX function to an ONNX model, one primitive at a time.

jax2onnx (0.17) cannot take this place. It has no rule for a choice by platform, which our
convolutions make, and onnxruntime refuses its reshapes for most of our policies once the batch may
be of any size. It also patches JAX while it traces.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from rollwright import kernels
from rollwright.envs.precision import Split
from rollwright.interop.onnx.acting import Named
from rollwright.interop.onnx.graph import BATCH, Graph, UntranslatableError
from rollwright.interop.onnx.primitives import RULES

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_RANDOM = "random numbers, even when it is deterministic"


def translate(function: Callable[[Named], Named], examples: Named) -> Any:
    """The ONNX model of a function of named arrays, for any size of their first axis.

    Its 32-bit integers are widened at both ends: 64 bits are usual in ONNX, and in Gymnasium.
    """
    (batch,) = jax.export.symbolic_shape(BATCH)
    inputs = {
        name: jax.ShapeDtypeStruct((batch, *example.shape[1:]), example.dtype)
        for name, example in examples.items()
    }
    names: list[str] = []

    def flat(*arrays: Any) -> list[Any]:
        outputs = function(dict(zip(inputs, arrays, strict=True)))
        names.extend(outputs)
        return list(outputs.values())

    graph, outputs = Graph(inputs), {}
    values, likes = zip(*(_narrowed(graph, *each) for each in inputs.items()), strict=True)
    with kernels.plain():
        program = jax.make_jaxpr(flat)(*likes)
    results = _inline(graph, program, jax.tree.leaves(values))
    for name, value, like in zip(names, results, program.out_avals, strict=True):
        outputs[name] = (value, like)
        if like.dtype == np.int32:
            outputs[name] = graph.cast(value, np.int64), jax.ShapeDtypeStruct(like.shape, np.int64)
    return graph.model(outputs)


def _narrowed(graph: Graph, name: str, like: Any) -> tuple[Any, Any]:
    """An input in 32 bits, with its shape and type."""
    if like.dtype == np.int64:
        return graph.cast(name, np.int32), jax.ShapeDtypeStruct(like.shape, np.int32)
    if like.dtype != np.float64:
        return name, like
    rounded, half = graph.cast(name, np.float32), jax.ShapeDtypeStruct(like.shape, np.float32)
    low_bits = graph.add("Sub", name, graph.cast(rounded, np.float64))
    return Split(rounded, graph.cast(low_bits, np.float32)), Split(half, half)


def _inline(graph: Graph, program: Any, inputs: Sequence[str]) -> list[str]:
    """Add a jaxpr's nodes, and give its outputs."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def read(variable: Any) -> str:
        if isinstance(variable, Literal):
            like: Any = variable.aval
            return graph.constant(np.asarray(variable.val, like.dtype))
        if variable not in values:
            is_key = _is_key(variable)
            values[variable] = graph.gap(_RANDOM) if is_key else graph.constant(constants[variable])
        return values[variable]

    for equation in jaxpr.eqns:
        arguments = list(map(read, equation.invars))
        try:
            results = _apply(graph, equation, arguments)
        except UntranslatableError as error:
            results = [graph.gap(str(error), *arguments) for _ in equation.outvars]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, equation: Any, arguments: list[str]) -> list[str]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALLS:
        return _inline(graph, parameters.get("jaxpr") or parameters["call_jaxpr"], arguments)
    if name == "cond":
        index, *operands = arguments
        if parameters.get("branches_platforms"):  # the last is the one for any platform
            return _inline(graph, parameters["branches"][-1], operands)
        branches = [_inline(graph, branch, operands) for branch in parameters["branches"]]
        return [_picked(graph, index, options) for options in zip(*branches, strict=True)]
    if any(map(_is_key, [*equation.invars, *equation.outvars])):
        raise UntranslatableError(_RANDOM)
    if name not in RULES:
        raise UntranslatableError(f"JAX's `{name}`, which has no translation")
    results = RULES[name](graph, equation, *arguments)
    return [results] if isinstance(results, str) else list(results)


def _picked(graph: Graph, index: str, options: Sequence[str]) -> str:
    rows = [graph.add("Unsqueeze", option, [0]) for option in options]
    return graph.add("Gather", graph.add("Concat", *rows, axis=0), index)


def _is_key(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
