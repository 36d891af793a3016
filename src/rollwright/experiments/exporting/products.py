"""Matrix products, convolutions and pooling, as ONNX nodes."""

import math
import string
from typing import Any

import numpy as np

from rollwright.experiments.exporting.graph import Graph, UntranslatableError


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
