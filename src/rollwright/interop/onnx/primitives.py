"""Each JAX primitive that can be exported, as ONNX nodes."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from rollwright.interop.onnx.graph import Graph, Shape, UntranslatableError


def _result(equation: Any) -> Shape:
    return equation.outvars[0].aval.shape


def reshape(graph: Graph, equation: Any, value: str) -> str:
    if equation.primitive.name == "reshape":
        value = graph.transpose(value, equation.params["dimensions"] or ())
    return graph.reshape(value, _result(equation))


def broadcast(graph: Graph, equation: Any, value: str) -> str:
    kept = dict(
        zip(equation.params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True)
    )
    lined_up = tuple(kept.get(axis, 1) for axis in range(len(_result(equation))))
    value = graph.reshape(value, lined_up)
    is_whole = lined_up == _result(equation)
    return value if is_whole else graph.add("Expand", value, graph.sizes(_result(equation)))


def concatenate(graph: Graph, equation: Any, *parts: str) -> str:
    return graph.add("Concat", *parts, axis=int(equation.params["dimension"]))


def stack(graph: Graph, equation: Any, *parts: str) -> str:
    axis = int(equation.params["axis"])
    return graph.add("Concat", *(graph.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def split(graph: Graph, equation: Any, value: str) -> list[str]:
    ends, axis = np.cumsum(equation.params["sizes"]), equation.params["axis"]
    pairs = zip([0, *ends], ends, strict=False)
    return [graph.add("Slice", value, [start], [end], [axis]) for start, end in pairs]


def unstack(graph: Graph, equation: Any, value: str) -> list[str]:
    axis, count = int(equation.params["axis"]), len(equation.outvars)
    return [graph.add("Gather", value, np.int64(index), axis=axis) for index in range(count)]


def cut(graph: Graph, equation: Any, value: str) -> str:
    parameters, shape = equation.params, equation.invars[0].aval.shape
    strides = parameters["strides"] or [1] * len(shape)
    rows = zip(parameters["start_indices"], parameters["limit_indices"], strides, strict=True)
    for axis, (start, end, stride) in enumerate(rows):
        if (start, end, stride) != (0, shape[axis], 1):
            value = graph.add("Slice", value, [start], [end], [axis], [stride])
    return value


def cut_at(graph: Graph, equation: Any, value: str, *starts: str) -> str:
    return _window(graph, equation, value, dict(enumerate(starts)))


def _window(graph: Graph, equation: Any, value: str, starts: dict[int, Any]) -> str:
    rows = zip(equation.invars[0].aval.shape, equation.params["slice_sizes"], strict=True)
    for axis, (whole, size) in enumerate(rows):
        if size != whole:
            first = _clamped(graph, starts.get(axis, [0]), [whole - size])
            value = graph.add("Slice", value, first, graph.add("Add", first, [size]), [axis])
    return value


def reverse(graph: Graph, equation: Any, value: str) -> str:
    for axis in equation.params["dimensions"]:
        value = graph.add("Slice", value, [-1], [-(2**62)], [axis], [-1])
    return value


def pad(graph: Graph, equation: Any, value: str, filling: str) -> str:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise UntranslatableError("padding between elements")
    return graph.add("Pad", value, [*before, *after], filling)


def iota(graph: Graph, equation: Any) -> str:
    shape, axis = _result(equation), equation.params["dimension"]
    end = graph.reshape(graph.sizes([shape[axis]]), ())
    counts = graph.cast(graph.add("Range", np.int64(0), end, np.int64(1)), equation.params["dtype"])
    lined_up = graph.reshape(counts, [shape[axis], *[1] * (len(shape) - axis - 1)])
    return graph.add("Expand", lined_up, graph.sizes(shape))


def size(graph: Graph, equation: Any) -> str:
    value = graph.reshape(graph.sizes([equation.params["dim"]]), ())
    return graph.cast(value, equation.outvars[0].aval.dtype)


def gather(graph: Graph, equation: Any, table: str, indices: str) -> str:
    """Indexing by arrays: each axis of the table is indexed, paired with the indices, or whole."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, result = equation.invars[0].aval.shape, _result(equation)
    if equation.invars[1].aval.ndim == 1:  # one window, as JAX writes a slice of a batch
        starts = {
            a: graph.add("Gather", indices, [n]) for n, a in enumerate(numbers.start_index_map)
        }
        return graph.reshape(_window(graph, equation, table, starts), result)
    paired, places = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    columns = [n for n, axis in enumerate(numbers.start_index_map) if sizes[axis] == 1]
    indexed = [numbers.start_index_map[column] for column in columns]
    whole = [axis for axis in range(len(shape)) if axis not in (*paired, *indexed)]
    if not indexed or any(sizes[axis] != shape[axis] for axis in whole):
        raise UntranslatableError("a slice whose start depends on the observation")
    leading = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    turned = [*places, *(axis for axis in range(len(leading)) if axis not in places)]
    indices = graph.add(
        "Gather", graph.transpose(indices, [*turned, len(turned)]), columns, axis=-1
    )
    indices = _clamped(graph, indices, [shape[axis] - 1 for axis in indexed])
    table = graph.transpose(table, [*paired, *indexed, *whole])
    rows = graph.add("GatherND", table, indices, batch_dims=len(paired))
    order = [*(leading[axis] for axis in turned), *numbers.offset_dims]
    rows = graph.reshape(rows, [result[axis] for axis in order])
    return graph.transpose(rows, np.argsort(order).tolist())


def _clamped(graph: Graph, indices: Any, largest: list[int]) -> str:
    return graph.add("Min", graph.add("Max", graph.cast(indices, np.int64), [0]), largest)


def product(graph: Graph, equation: Any, *operands: str) -> str:
    summed, paired = equation.params["dimension_numbers"]
    dtype = equation.outvars[0].aval.dtype
    left, right = (
        value if variable.aval.dtype == dtype else graph.cast(value, dtype)
        for value, variable in zip(operands, equation.invars, strict=True)
    )
    left_rank, right_rank = (variable.aval.ndim for variable in equation.invars)
    if not paired[0] and right_rank <= 2 and tuple(map(tuple, summed)) == ((left_rank - 1,), (0,)):
        return graph.add("MatMul", left, right)
    first = string.ascii_lowercase[:left_rank]
    second = list(string.ascii_lowercase[left_rank:][:right_rank])
    for ours, theirs in zip((*summed[0], *paired[0]), (*summed[1], *paired[1]), strict=True):
        second[theirs] = first[ours]
    result = [first[axis] for axis in paired[0]]
    result += [letter for letter in first if letter not in second]
    result += [letter for letter in second if letter not in first]
    return graph.add(
        "Einsum", left, right, equation=f"{first},{''.join(second)}->{''.join(result)}"
    )


def convolution(graph: Graph, equation: Any, images: str, kernel: str) -> str:
    parameters = equation.params
    if max(*parameters["lhs_dilation"], parameters["batch_group_count"]) > 1:
        raise UntranslatableError("a transposed convolution")
    of_images, of_kernel, of_result = parameters["dimension_numbers"]
    result = graph.add(
        "Conv",
        graph.transpose(images, of_images),
        graph.transpose(kernel, of_kernel),
        strides=list(parameters["window_strides"]),
        pads=_pads(parameters["padding"]),
        dilations=list(parameters["rhs_dilation"]),
        group=parameters["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(of_result).tolist())


def pool(graph: Graph, equation: Any, value: str) -> str:
    """The maximum or the sum of each window. Axes that no window spans count as the batch."""
    parameters = equation.params
    rows = list(
        zip(
            *(parameters[n] for n in ("window_dimensions", "window_strides", "padding")),
            strict=True,
        )
    )
    spanned = [axis for axis, row in enumerate(rows) if row != (1, 1, (0, 0))]
    if not spanned:
        return value
    if len(spanned) > 3 or max(*parameters["base_dilation"], *parameters["window_dilation"]) > 1:
        raise UntranslatableError("pooling that is dilated, or over more than three axes")
    order = [axis for axis in range(len(rows)) if axis not in spanned] + spanned
    before, after = (
        [variable.aval.shape[axis] for axis in order]
        for variable in (equation.invars[0], equation.outvars[0])
    )
    planes = [math.prod(before[: -len(spanned)]), 1, *before[-len(spanned) :]]
    value = graph.reshape(graph.transpose(value, order), planes)
    window, strides, padding = zip(*(rows[axis] for axis in spanned), strict=True)
    options = {"kernel_shape": list(window), "strides": list(strides), "pads": _pads(padding)}
    if equation.primitive.name == "reduce_window_max":
        value = graph.add("MaxPool", value, **options)
    else:
        value = graph.add("Conv", value, np.ones((1, 1, *window), np.float32), **options)
    return graph.transpose(graph.reshape(value, after), np.argsort(order).tolist())


def _pads(padding: Any) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in padding]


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


def _top(graph: Graph, equation: Any, value: str) -> list[str]:
    count, axis = equation.params["k"], int(equation.params.get("axis", -1))
    values, places = graph.add_with_outputs(2, "TopK", value, [count], axis=axis)
    return [values, graph.cast(places, np.int32)]


def _angle(graph: Graph, equation: Any, y: str, x: str) -> str:
    zero, half_turn = _as(equation, 0), _as(equation, math.pi)
    ratio = graph.add("Where", graph.add("Equal", y, zero), zero, graph.add("Div", y, x))
    turn = graph.add("Where", graph.add("Less", y, zero), -half_turn, half_turn)
    beyond = graph.add("Where", graph.add("Less", x, zero), turn, zero)
    return graph.add("Add", graph.add("Atan", ratio), beyond)


def _is_finite(graph: Graph, equation: Any, value: str) -> str:
    return graph.add("Not", graph.add("Or", graph.add("IsNaN", value), graph.add("IsInf", value)))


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
    "atan2": _angle,
    "is_finite": _is_finite,
    "top_k": _top,
    "square": _power,
    "integer_pow": _power,
    "round": _round,
    "select_n": _select,
    "reshape": reshape,
    "squeeze": reshape,
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
    "broadcast_in_dim": broadcast,
    "concatenate": concatenate,
    "stack": stack,
    "split": split,
    "unstack": unstack,
    "tile": lambda graph, equation, x: graph.add("Tile", x, list(equation.params["reps"])),
    "slice": cut,
    "dynamic_slice": cut_at,
    "rev": reverse,
    "pad": pad,
    "iota": iota,
    "dim_as_value": size,
    "gather": gather,
    "dot_general": product,
    "conv_general_dilated": convolution,
    "reduce_window_max": pool,
    "reduce_window_sum": pool,
}
