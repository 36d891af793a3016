"""What each operation of a graph computes. Each takes its inputs, and then its options.

Values and gradients are PyTorch's, at a kink too. The names are in checkpoints, so none may change.
Options come from files, so none may decide a long loop, or the size of a NumPy array.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rollwright.networks.layers import activate

Axes = tuple[int, ...]

_SMALL_WINDOW = 6  # the sum of its sides
_DTYPES = {"float": jnp.float32, "int": jnp.int32, "bool": jnp.bool_}


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise TypeError("it is not a number")
    return value


def _root(value: Array) -> Array:
    """A square root whose slope at zero is zero, as that of a norm is."""
    return jnp.where(value == 0, 0.0, jnp.sqrt(jnp.where(value == 0, 1.0, value)))


def _softplus(value: Array, beta: float, threshold: float) -> Array:
    return jnp.where(value * beta > threshold, value, jax.nn.softplus(value * beta) / beta)


def _hardtanh(value: Array, low: float, high: float) -> Array:
    return jnp.where(value <= low, low, jnp.where(value >= high, high, value))


def _standardize(value: Array, axes: Axes, eps: float) -> Array:
    centred = value - value.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + eps)


def _power(base: Any, exponent: Any) -> Array:
    if not isinstance(exponent, int | float):
        return jnp.power(base, exponent)
    return jnp.power(base, int(exponent) if exponent in range(-8, 9) else jnp.float32(exponent))


def _slice(value: Array, axis: int, start: int, stop: int | None, step: int) -> Array:
    return jax.lax.slice_in_dim(value, start, stop, step, axis)


def _put(whole: Array, part: Array, axis: int, start: int, stop: int, step: int) -> Array:
    """`whole`, with `part` in place of that slice of it."""
    part = part.astype(whole.dtype)
    if step == 1:
        before, after = _slice(whole, axis, 0, start, 1), _slice(whole, axis, stop, None, 1)
        return jnp.concatenate([before, part, after], axis)
    places = jax.lax.iota(jnp.int32, whole.shape[axis]) - start
    is_new = (places >= 0) & (places < stop - start) & (places % step == 0)
    spread = jnp.take(part, places // step, axis, mode="clip")
    return jnp.where(is_new.reshape(-1, *[1] * (whole.ndim - 1 - axis % whole.ndim)), spread, whole)


def _overwrite(old: Array, new: Array) -> Array:
    """A change in place that autograd does not see: the new value, with the old one's gradient."""
    old = jnp.where(jnp.isfinite(old), old, 0)
    return jax.lax.stop_gradient(new) + (old - jax.lax.stop_gradient(old))


def _index(value: Array, *arguments: Any) -> Array:
    """Index these axes with arrays. An index out of range gives NaN, which stops training."""
    *indices, axes = arguments
    chosen = dict(zip(axes, indices, strict=True))
    where = tuple(chosen.get(axis, slice(None)) for axis in range(value.ndim))
    return jnp.asarray(value).at[where].get(mode="fill")


def _argsort(value: Array, axis: int) -> Array:
    """By the one way of sorting that ONNX has."""
    last = jnp.moveaxis(jax.lax.stop_gradient(value), axis, -1)
    return jnp.moveaxis(jax.lax.top_k(-last, last.shape[-1])[1], -1, axis)


def _pad(value: Array, before: Axes, after: Axes, filling: float) -> Array:
    margins = [(low, high, 0) for low, high in zip(before, after, strict=True)]
    return jax.lax.pad(value, jnp.asarray(filling, value.dtype), margins)


def _pool(
    start: float, join: Any, value: Array, window: Axes, strides: Axes, before: Axes, after: Axes
) -> Array:
    """Over the last axes."""
    ones = (1,) * (value.ndim - len(window))
    margins = [*[(0, 0)] * len(ones), *zip(before, after, strict=True)]
    return jax.lax.reduce_window(value, start, join, ones + window, ones + strides, margins)


def _max_pool(value: Array, window: Axes, strides: Axes, before: Axes, after: Axes) -> Array:
    """A small window is compared place by place, whose gradient a CPU finds three times as fast."""
    if sum(window) > _SMALL_WINDOW or min(window) < 1 or value.ndim == len(window):
        return _pool(-math.inf, jax.lax.max, value, window, strides, before, after)
    first = value.ndim - len(window) - 1
    value = jnp.moveaxis(value, first, -1)  # the channels, as a convolution left them
    value = _pad(value, (*[0] * first, *before, 0), (*[0] * first, *after, 0), -math.inf)
    for axis, size, stride in reversed(list(zip(itertools.count(first), window, strides))):
        spare = value.shape[axis] - size + 1
        parts = [_slice(value, axis, start, start + spare, stride) for start in range(size)]
        value = functools.reduce(lambda best, part: jnp.where(part > best, part, best), parts)
    return jnp.moveaxis(value, -1, first)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda value, axes, keepdims: function(value, axes, keepdims=keepdims)


def _max(value: Array, axes: Axes, keepdims: bool) -> Array:
    """The first of the largest takes the gradient. JAX's own rule looks for the result among the
    values, and divides by zero if XLA has computed those again with other rounding."""
    last = jnp.moveaxis(value, axes, range(-len(axes), 0))
    rows = last.reshape(*last.shape[: value.ndim - len(axes)], -1)
    is_first = jax.lax.iota(jnp.int32, rows.shape[-1]) == rows.argmax(-1, keepdims=True)
    result = jnp.where(is_first, rows, 0).sum(-1).astype(value.dtype)
    return jnp.expand_dims(result, axes) if keepdims else result


_IN_NUMPY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "matmul"),
    *("maximum", "minimum", "negative", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos"),
    *("arctan2", "sign", "floor", "ceil", "rint", "where", "isnan", "equal", "not_equal", "less"),
    *("less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor"),
    *("logical_not", "broadcast_to", "transpose", "flip", "cumsum", "take_along_axis"),
)
_ACTIVATIONS = ("relu", "tanh", "sigmoid", "gelu", "silu", "mish", "log_sigmoid")

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _IN_NUMPY},
    **{name: functools.partial(activate, name) for name in _ACTIVATIONS},
    **{
        name: _reduction(getattr(jnp, name))
        for name in ("sum", "mean", "any", "all", "argmax", "argmin")
    },
    "max": _max,
    "min": lambda value, axes, keepdims: -_max(-value, axes, keepdims),
    "logsumexp": _reduction(jax.nn.logsumexp),
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "standardize": _standardize,
    "gelu_tanh": jax.nn.gelu,
    "leaky_relu": lambda value, slope: jnp.where(value > 0, value, slope * value),
    "elu": jax.nn.elu,
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "erf": jax.lax.erf,
    "root": _root,
    "power": _power,
    "stop_gradient": jax.lax.stop_gradient,
    "overwrite": _overwrite,
    "number": _number,
    "cast": lambda value, dtype: jnp.asarray(value).astype(_DTYPES[dtype]),
    "arange": lambda size: jax.lax.iota(jnp.int32, size),
    "reshape": jnp.reshape,
    "concatenate": lambda *parts: jnp.concatenate(parts[:-1], parts[-1]),
    "slice": _slice,
    "put": _put,
    "index": _index,
    "argsort": _argsort,
    "pad": _pad,
    "max_pool": _max_pool,
    "sum_pool": functools.partial(_pool, 0.0, jax.lax.add),
}
