"""PyTorch's operators as operations of the graph. Each rule has the call's `result` to look at."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rollwright.interop.torch.calls import (
    Call,
    Op,
    UntranslatableError,
    axes_of,
    each_side,
    kind_of,
)

Rule = Callable[[Call], Any]


def _reshaped(value: Any, shape: Any) -> Op:
    return Op("reshape", value).given(shape)


def _cast(value: Any, call: Call) -> Any:
    """With the type of the result."""
    kind = kind_of(call.result.dtype)
    is_already = isinstance(value, torch.Tensor) and kind_of(value.dtype) == kind
    return value if is_already else Op("cast", value).given(kind)


def _filled(value: Any, call: Call) -> Op:
    return Op("broadcast_to", _cast(value, call)).given(call.result.shape)


def _arange(call: Call) -> Any:
    counts = Op("multiply", Op("arange").given(len(call.result)), call.step or 1)
    return _cast(Op("add", counts, call.start or 0), call)


# Arithmetic


def _scaled(value: Any, factor: Any) -> Any:
    return value if factor in (None, 1) else Op("multiply", value, factor)


def _divide(call: Call) -> Any:
    if call.rounding_mode == "floor":
        return Op("floor_divide", call.x, call.y)
    if call.rounding_mode == "trunc":
        return _cast(Op("cast", Op("divide", call.x, call.y)).given("int"), call)
    return Op("divide", call.x, call.y)


def _clamp(call: Call) -> Any:
    value = call.x
    for test, bound in (("less", call.min), ("greater", call.max)):
        value = value if bound is None else Op("where", Op(test, value, bound), bound, value)
    return value


def _logical(name: str, call: Call) -> Op:
    if call.result.dtype != torch.bool:
        raise UntranslatableError("bitwise arithmetic")
    return Op(name, *(each for each in (call.x, call.y) if each is not None))


def _round(call: Call) -> Op:
    shift = 10.0 ** (call.decimals or 0)
    return _cast(Op("divide", Op("rint", Op("multiply", call.x, shift)), shift), call)


def _reduce(name: str, call: Call) -> Op:
    value = call.x if call.dtype is None else _cast(call.x, call)
    return Op(name, value).given(axes_of(call.x, call.dim), bool(call.keepdim))


def _place_of(name: str, call: Call) -> Op:
    value, dim = (_reshaped(call.x, [-1]), 0) if call.dim is None else (call.x, call.dim)
    return _reshaped(Op(name, value).given(dim, False), call.result.shape)


def _variance(call: Call) -> Op:
    axes = axes_of(call.x, call.dim)
    lost = next(each for each in (call.correction, call.unbiased, 1) if each is not None)
    centred = Op("subtract", call.x, Op("mean", call.x).given(axes, True))
    total = Op("sum", Op("power", centred, 2)).given(axes, bool(call.keepdim))
    count = math.prod(call.x.shape[axis] for axis in axes)
    return Op("divide", total, Op("subtract", count, float(lost)))


def _abs(value: Any) -> Op:
    return Op("multiply", value, Op("sign", value))


def _norm(call: Call) -> Op:
    options = axes_of(call.x, call.dim), bool(call.keepdim)
    if call.ord == 2:
        return Op("root", Op("sum", Op("power", call.x, 2)).given(*options))
    if call.ord not in (1, math.inf):
        raise UntranslatableError(f"a norm of order {call.ord}")
    return Op("sum" if call.ord == 1 else "max", _abs(call.x)).given(*options)


def _hardsigmoid(call: Call) -> Op:
    return Op("divide", Op("hardtanh", Op("add", call.x, 3.0)).given(0.0, 6.0), 6.0)


# Shapes and indices


def _permuted(value: Any, order: Any) -> Op:
    return Op("transpose", value).given(order)


def _swap(call: Call) -> Op:
    order = list(range(call.x.ndim))
    order[call.dim0], order[call.dim1] = order[call.dim1], order[call.dim0]
    return _permuted(call.x, order)


def _slice(call: Call) -> Op:
    start, stop, step = slice(call.start, call.end, call.step).indices(call.x.shape[call.dim])
    return Op("slice", call.x).given(call.dim % call.x.ndim, start, max(start, stop), step)


def _concatenate(call: Call) -> Op:
    parts = [part for part in call.x if part.numel()] or call.x[:1]
    return Op("concatenate", *parts).given(call.dim)


def _index(call: Call) -> Op:
    chosen = {axis: each for axis, each in enumerate(call.indices) if each is not None}
    if any(each.dtype == torch.bool for each in chosen.values()):
        raise UntranslatableError("indexing by a mask, whose result has no fixed shape")
    return Op("index", call.x, *chosen.values()).given(list(chosen))


def _gather(call: Call) -> Op:
    value, dim = call.x, call.dim % call.x.ndim
    for axis, size in enumerate(call.index.shape):
        if axis != dim and size != call.x.shape[axis]:
            value = Op("slice", value).given(axis, 0, size, 1)
    return Op("take_along_axis", value, call.index).given(dim)


def _embedding(call: Call) -> Op:
    rows = Op("index", call.weight, call.indices).given([0])
    if call.padding_idx < 0:
        return rows
    is_padding = _reshaped(Op("equal", call.indices, call.padding_idx), [*call.indices.shape, 1])
    return Op("where", is_padding, Op("stop_gradient", rows), rows)


def _pad(call: Call) -> Op:
    margins = [*call.pad, *[0] * (2 * call.x.ndim - len(call.pad))]
    return Op("pad", call.x).given(margins[-2::-2], margins[::-2], call.value)


# Layers


def _linear(call: Call) -> Op:
    if call.weight.ndim != 2:
        raise UntranslatableError("a linear layer whose weight is not a matrix")
    bias = [] if call.bias is None else [call.bias]
    return Op("linear", call.x, _permuted(call.weight, [1, 0]), *bias)


def _convolution(call: Call) -> Op:
    sides = call.weight.ndim - 2
    if call.x.ndim != call.weight.ndim:
        raise UntranslatableError("a convolution of an input with no axis for the batch")
    strides, dilations = each_side(call.stride, sides), each_side(call.dilation, sides)
    if isinstance(call.padding, str):
        spans = zip(dilations, call.weight.shape[2:], strict=True)
        totals = [step * (size - 1) * (call.padding == "same") for step, size in spans]
    else:
        totals = [2 * each for each in each_side(call.padding, sides)]
    before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    weight = _permuted(call.weight, [*range(2, sides + 2), 1, 0])
    layer = Op("convolution", call.x, weight, *([] if call.bias is None else [call.bias]))
    return layer.given(strides, dilations, before, after, call.groups)


def _pool(name: str, sides: int, call: Call) -> Op:
    if max(call.dilation or [1]) > 1:
        raise UntranslatableError("dilated pooling")
    window, before = each_side(call.kernel_size, sides), each_side(call.padding, sides)
    strides = each_side(call.stride or window, sides)
    after = [
        max((call.result.shape[i] - 1) * strides[i] + window[i] - call.x.shape[i] - before[i], 0)
        for i in range(-sides, 0)
    ]
    return Op(name, call.x).given(window, strides, before, after)


def _average_pool(sides: int, call: Call) -> Op:
    total = _pool("sum_pool", sides, call)
    window, strides, before, after = total.options
    if call.divisor_override or not any(before + after):
        return Op("divide", total, float(call.divisor_override or math.prod(window)))
    ones = Op("broadcast_to", 1.0).given(call.x.shape[-sides:])
    if call.count_include_pad:  # but not what `ceil_mode` adds beyond it
        ones = Op("pad", ones).given(before, before, 1.0)
        before, after = [0] * sides, [max(b - a, 0) for a, b in zip(before, after, strict=True)]
    return Op("divide", total, Op("sum_pool", ones).given(window, strides, before, after))


def affine(value: Any, call: Call, *, by_channel: bool = True) -> Any:
    """Apply a normalisation's weight and bias, if it has them."""
    for name, array in (("multiply", call.weight), ("add", call.bias)):
        if array is not None:
            shape = [-1, *[1] * (call.x.ndim - 2)] if by_channel else array.shape
            value = Op(name, value, _reshaped(array, shape))
    return value


def _layer_norm(call: Call) -> Any:
    axes = range(call.x.ndim - len(call.normalized_shape), call.x.ndim)
    return affine(Op("standardize", call.x).given(axes, call.eps), call, by_channel=False)


def _group_norm(call: Call) -> Any:
    if call.running_mean is not None:
        raise UntranslatableError("instance normalisation with running statistics")
    groups = call.num_groups or call.x.shape[1]
    grouped = _reshaped(call.x, [len(call.x), groups, call.x[0].numel() // groups])
    return affine(_reshaped(Op("standardize", grouped).given([2], call.eps), call.x.shape), call)


def _unary(name: str, call: Call) -> Op:
    return Op(name, call.x)


def _binary(name: str, call: Call) -> Op:
    return Op(name, call.x, call.y)


def _each(rule: Callable[[str, Call], Any], *same: str, **renamed: str) -> dict[str, Rule]:
    names = {name: name for name in same} | renamed
    return {theirs: functools.partial(rule, ours) for theirs, ours in names.items()}


def _constant(value: float, call: Call) -> Op:
    return _filled(value, call)


_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")

RULES: dict[str, Rule] = {
    **_each(_unary, "relu", "tanh", "sigmoid", "silu", "mish", "log_sigmoid", "erf", "sin", "cos"),
    **_each(_unary, "exp", "expm1", "log", "log1p", "sqrt", "sign", "floor", "ceil", "isnan"),
    **_each(_unary, neg="negative", detach="stop_gradient"),
    **_each(_binary, "maximum", "minimum", "remainder", "fmod", "floor_divide", "matmul"),
    **_each(_binary, mul="multiply", pow="power", atan2="arctan2", mm="matmul", bmm="matmul"),
    **_each(_binary, eq="equal", ne="not_equal", lt="less", le="less_equal"),
    **_each(_binary, gt="greater", ge="greater_equal", dot="matmul", mv="matmul"),
    **{
        f"{family}_{name}": functools.partial(_logical, f"logical_{name}")
        for family in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    **_each(_reduce, "sum", "mean", "any", "all", "logsumexp", amax="max", amin="min"),
    **_each(_place_of, "argmax", "argmin"),
    **dict.fromkeys(_RESHAPES, lambda call: _reshaped(call.x, call.result.shape)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("group_norm", "instance_norm"), _group_norm),
    **{f"max_pool{n}d": functools.partial(_pool, "max_pool", n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (1, 2, 3)},
    **{
        form.format(name): functools.partial(_constant, value)
        for name, value in {"zeros": 0, "ones": 1, "empty": 0}.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    **dict.fromkeys(("full", "full_like", "new_full"), lambda c: _filled(c.fill_value, c)),
    **dict.fromkeys(("_to_copy", "clone"), lambda call: _cast(call.x, call)),
    "zero": lambda call: _filled(0, call),
    "fill": lambda call: _filled(call.y, call),
    "copy": lambda call: _filled(call.y, call),
    "expand": lambda call: _filled(call.x, call),
    "arange": _arange,
    "add": lambda call: Op("add", call.x, _scaled(call.y, call.alpha)),
    "sub": lambda call: Op("subtract", call.x, _scaled(call.y, call.alpha)),
    "rsub": lambda call: Op("subtract", call.y, _scaled(call.x, call.alpha)),
    "div": _divide,
    "reciprocal": lambda call: Op("divide", 1.0, call.x),
    "rsqrt": lambda call: Op("divide", 1.0, Op("sqrt", call.x)),
    "abs": lambda call: _abs(call.x),
    "round": _round,
    "where": lambda call: Op("where", call.x, call.y, call.other),
    "masked_fill": lambda call: Op("where", call.mask, _cast(call.value, call), call.x),
    "var": _variance,
    "std": lambda call: Op("root", _variance(call)),
    "linalg_vector_norm": _norm,
    "cumsum": lambda call: Op("cumsum", _cast(call.x, call)).given(call.dim),
    "softmax": lambda call: Op("softmax", _cast(call.x, call)).given(call.dim),
    "log_softmax": lambda call: Op("log_softmax", _cast(call.x, call)).given(call.dim),
    "gelu": lambda call: Op("gelu_tanh" if call.approximate == "tanh" else "gelu", call.x),
    "leaky_relu": lambda call: Op("leaky_relu", call.x).given(call.negative_slope),
    "elu": lambda call: _scaled(Op("elu", call.x).given(call.alpha), call.scale),
    "softplus": lambda call: Op("softplus", call.x).given(call.beta, call.threshold),
    "hardtanh": lambda call: Op("hardtanh", call.x).given(call.min_val, call.max_val),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda call: Op("multiply", call.x, _hardsigmoid(call)),
    "permute": lambda call: _permuted(call.x, axes_of(call.x, call.dims)),
    "transpose": _swap,
    "flip": lambda call: Op("flip", call.x).given(axes_of(call.x, call.dims)),
    "slice": _slice,
    "cat": _concatenate,
    "index": _index,
    "gather": _gather,
    "argsort": lambda c: Op("argsort", _scaled(c.x, -1 if c.descending else 1)).given(c.dim),
    "constant_pad_nd": _pad,
    "embedding": _embedding,
    "linear": _linear,
    "layer_norm": _layer_norm,
}
"""By the operator's name in `torch.ops.aten`."""
