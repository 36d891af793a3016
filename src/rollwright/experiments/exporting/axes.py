"""The primitives that move elements about, as ONNX nodes."""

from typing import Any

import numpy as np

from rollwright.experiments.exporting.graph import Graph, Shape, UntranslatableError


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
