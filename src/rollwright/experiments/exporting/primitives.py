"""Each JAX primitive that can be exported, as ONNX nodes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from rollwright.experiments.exporting import axes, products
from rollwright.experiments.exporting.graph import Graph, UntranslatableError

Rule = Callable[..., Any]
"""(graph, equation, *its inputs) → its output, or a list of them."""

_ELEMENTWISE = {
    **{
        name: name.capitalize()
        for name in (
            *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "floor", "ceil"),
            *("sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "pow"),
        )
    },
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _as(equation: Any, number: float) -> Any:
    return np.asarray(number, equation.outvars[0].aval.dtype)


def _elementwise(operator: str, graph: Graph, equation: Any, *inputs: str) -> str:
    return graph.add(operator, *inputs)


def _logical(operator: str, graph: Graph, equation: Any, *inputs: str) -> str:
    is_bitwise = equation.outvars[0].aval.dtype != bool
    return graph.add("Bitwise" * is_bitwise + operator, *inputs)


def _power(graph: Graph, equation: Any, base: str) -> str:
    exponent = equation.params.get("y", 2)
    if not exponent:
        return graph.add("Expand", _as(equation, 1), graph.add("Shape", base))
    product = functools.reduce(
        lambda left, _: graph.add("Mul", left, base), range(1, abs(exponent)), base
    )
    return product if exponent > 0 else graph.add("Reciprocal", product)


def _round(graph: Graph, equation: Any, value: str) -> str:
    if equation.params["rounding_method"].name != "TO_NEAREST_EVEN":
        raise UntranslatableError("rounding away from zero")
    return graph.add("Round", value)


def _select(graph: Graph, equation: Any, which: str, *cases: str) -> str:
    if equation.invars[0].aval.dtype != bool:
        chosen = cases[0]
        for index, case in enumerate(cases[1:], 1):
            chosen = _where(
                graph, equation, graph.add("Equal", which, np.int32(index)), case, chosen
            )
        return chosen
    return _where(graph, equation, which, cases[1], cases[0])


def _where(graph: Graph, equation: Any, condition: str, *cases: str) -> str:
    dtype = equation.outvars[0].aval.dtype
    if dtype in (np.float32, np.int32):
        return graph.add("Where", condition, *cases)
    kind = np.float64 if jnp.issubdtype(dtype, np.floating) else np.int64
    wide = [graph.cast(case, kind) for case in cases]  # onnxruntime lacks the narrower types
    return graph.cast(graph.add("Where", condition, *wide), dtype)


def _reduce(operator: str, graph: Graph, equation: Any, value: str) -> str:
    is_flags = equation.outvars[0].aval.dtype == bool
    value = graph.cast(value, np.int32) if is_flags else value
    along = list(equation.params["axes"])
    result = graph.add(operator, value, along, keepdims=0, noop_with_empty_axes=1)
    return graph.cast(result, bool) if is_flags else result


def _extreme(operator: str, graph: Graph, equation: Any, value: str) -> str:
    if equation.invars[0].aval.dtype == bool:
        value = graph.cast(value, np.int32)
    index = graph.add(operator, value, axis=int(equation.params["axes"][0]), keepdims=0)
    return graph.cast(index, equation.params["index_dtype"])


def _each(rule: Rule, operators: dict[str, str]) -> dict[str, Rule]:
    return {name: functools.partial(rule, operator) for name, operator in operators.items()}


RULES: dict[str, Rule] = {
    **_each(_elementwise, _ELEMENTWISE),
    **_each(_logical, {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}),
    **_each(_reduce, {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min")}),
    **_each(_reduce, {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}),
    **_each(_extreme, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    **dict.fromkeys(
        ("stop_gradient", "copy", "name", "device_put", "optimization_barrier"),
        lambda graph, equation, *inputs: inputs,
    ),
    "ne": lambda graph, _, left, right: graph.add("Not", graph.add("Equal", left, right)),
    "rem": lambda graph, _, left, right: graph.add("Mod", left, right, fmod=1),
    "rsqrt": lambda graph, _, value: graph.add("Reciprocal", graph.add("Sqrt", value)),
    "erfc": lambda graph, equation, x: graph.add("Sub", _as(equation, 1), graph.add("Erf", x)),
    "expm1": lambda graph, equation, x: graph.add("Sub", graph.add("Exp", x), _as(equation, 1)),
    "log1p": lambda graph, equation, x: graph.add("Log", graph.add("Add", x, _as(equation, 1))),
    "clamp": lambda graph, _, low, x, high: graph.add("Min", graph.add("Max", x, low), high),
    "cumsum": lambda graph, equation, x: graph.add(
        "CumSum", x, np.int64(equation.params["axis"]), reverse=int(equation.params["reverse"])
    ),
    "convert_element_type": lambda graph, equation, x: graph.cast(x, equation.params["new_dtype"]),
    "square": _power,
    "integer_pow": _power,
    "round": _round,
    "select_n": _select,
    "reshape": axes.reshape,
    "squeeze": axes.reshape,
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
    "broadcast_in_dim": axes.broadcast,
    "concatenate": axes.concatenate,
    "stack": axes.stack,
    "split": axes.split,
    "unstack": axes.unstack,
    "tile": lambda graph, equation, x: graph.add("Tile", x, list(equation.params["reps"])),
    "slice": axes.cut,
    "dynamic_slice": axes.cut_at,
    "rev": axes.reverse,
    "pad": axes.pad,
    "iota": axes.iota,
    "dim_as_value": axes.size,
    "gather": axes.gather,
    "dot_general": products.product,
    "conv_general_dilated": products.convolution,
    "reduce_window_max": products.pool,
    "reduce_window_sum": products.pool,
}
