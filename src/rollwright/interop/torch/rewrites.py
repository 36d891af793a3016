"""PyTorch's operators in terms of simpler ones, which are then recorded in their place."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollwright.interop.torch.calls import Call, UntranslatableError, each_side


def _part(value: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return torch.ops.aten.slice(value, dim, start, stop)


def _select(call: Call) -> Tensor:
    start = range(call.x.shape[call.dim])[call.index]
    return _part(call.x, call.dim, start, start + 1).squeeze(call.dim)


def _split(call: Call) -> list[Tensor]:
    sizes, whole = call.y, call.x.shape[call.dim]
    sizes = [sizes] * -(-whole // sizes) if isinstance(sizes, int) else sizes
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_part(call.x, call.dim, start, stop) for start, stop in ends]


def _repeat(call: Call) -> Tensor:
    shape = [*[1] * (len(call.repeats) - call.x.ndim), *call.x.shape]
    value = call.x.reshape(shape)
    for dim, count in enumerate(call.repeats):
        if count != 1:
            copies = value.unsqueeze(dim).expand(*value.shape[:dim], count, *value.shape[dim:])
            value = copies.flatten(dim, dim + 1)
    return value.clone()


def _roll(call: Call) -> Tensor:
    value = call.x if call.dims else call.x.flatten()
    for shift, dim in zip(call.shifts, call.dims or [0], strict=True):
        cut, size = -shift % value.shape[dim], value.shape[dim]
        value = torch.cat([_part(value, dim, cut, size), _part(value, dim, 0, cut)], dim)
    return value.reshape(call.x.shape)


def _unfold(call: Call) -> Tensor:
    dim = call.dimension % call.x.ndim
    places = torch.arange(0, call.x.shape[dim] - call.size + 1, call.step)[:, None]
    return _along(call.x, dim, places + torch.arange(call.size)).movedim(dim + 1, -1)


def _along(value: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.ops.aten.index(value, [*[None] * (dim % value.ndim), index])


def _edge_pad(call: Call, *, reflects: bool) -> Tensor:
    value = call.x
    for back, (before, after) in enumerate(zip(call.y[::2], call.y[1::2], strict=True), 1):
        last = value.shape[-back] - 1
        places = torch.arange(-before, last + 1 + after)
        places = last - (last - places.abs()).abs() if reflects else places.clamp(0, last)
        value = _along(value, -back, places)
    return value


def _triangle(keeps: Callable[[Tensor, int], Tensor], call: Call) -> Tensor:
    rows, columns = map(torch.arange, call.x.shape[-2:])
    return call.x.masked_fill(~keeps(columns - rows[:, None], call.diagonal), 0)


def _index_put(call: Call) -> Tensor:
    mask, *others = call.indices
    if others or mask.dtype != torch.bool or call.values.numel() != 1 or call.accumulate:
        raise UntranslatableError("assigning through a list or a tensor of indices")
    mask = mask.reshape(*mask.shape, *[1] * (call.x.ndim - mask.ndim))
    return torch.where(mask, call.values.reshape(()), call.x)


def _one_hot(call: Call) -> Tensor:
    if call.num_classes < 0:
        raise UntranslatableError("one_hot without num_classes")
    return (call.x.unsqueeze(-1) == torch.arange(call.num_classes)).long()


def _extreme(call: Call, *, is_max: bool) -> Any:
    if call.other is not None:
        return (torch.maximum if is_max else torch.minimum)(call.x, call.other)
    if call.dim is None:
        return call.x.amax() if is_max else call.x.amin()
    places = (torch.argmax if is_max else torch.argmin)(call.x, call.dim, keepdim=True)
    both = call.x.gather(call.dim, places), places
    return both if call.keepdim else tuple(each.squeeze(call.dim) for each in both)


def _sort(call: Call) -> tuple[Tensor, Tensor]:
    places = call.x.argsort(call.dim, descending=bool(call.descending or call.largest))
    places = places if call.k is None else _part(places, call.dim, 0, call.k)
    return call.x.gather(call.dim, places), places


def _adaptive(call: Call, sides: int, *, is_max: bool) -> Any:
    def pooled(value: Tensor, dim: int) -> Tensor:
        return value.amax(dim) if is_max else value.mean(dim)

    value = call.x
    for dim, count in enumerate(each_side(call.output_size, sides), value.ndim - sides):
        size = value.shape[dim]
        if size % count == 0:
            value = pooled(value.unflatten(dim, (count, size // count)), dim + 1)
        else:
            ends = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            value = torch.stack([pooled(_part(value, dim, *each), dim) for each in ends], dim)
    return (value, torch.empty(value.shape, device="meta")) if is_max else value  # no indices


def _attention(call: Call) -> Tensor:
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    if call.enable_gqa:
        share = query.shape[-3] // key.shape[-3]
        key, value = (each.repeat_interleave(share, -3) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    scores = query @ key.transpose(-1, -2) * scale
    if call.is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return functional.dropout(scores.softmax(-1), call.dropout_p) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = (scores <= -VAST).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return functional.dropout(weights, call.dropout_p) @ value


def _feature_dropout(call: Call) -> Tensor:
    kept = torch.ones(*call.x.shape[:2], *[1] * (call.x.ndim - 2))
    return call.x * functional.dropout(kept, call.p, call.train)


def _rms_norm(call: Call) -> Tensor:
    eps = torch.finfo(torch.float32).eps if call.eps is None else call.eps
    squares = call.x.pow(2).mean(list(range(-len(call.normalized_shape), 0)), keepdim=True)
    value = call.x * (squares + eps).rsqrt()
    return value if call.weight is None else value * call.weight


def _nan_to_num(call: Call) -> Tensor:
    most = torch.finfo(torch.float32).max
    value = call.x.masked_fill(call.x.isnan(), call.nan or 0.0)
    value = value.masked_fill(value == math.inf, most if call.posinf is None else call.posinf)
    return value.masked_fill(value == -math.inf, -most if call.neginf is None else call.neginf)


def _cdist(call: Call) -> Tensor:
    return torch.linalg.vector_norm(call.x.unsqueeze(-2) - call.y.unsqueeze(-3), call.p, -1)


VAST = 1e30
"""Stands for infinity in a stored array, such as a mask, since checkpoints hold finite numbers."""

REWRITES: dict[str, Callable[[Call], Any]] = {
    "alias": lambda call: call.x.view(call.x.shape),
    "t": lambda call: call.x.transpose(0, -1),
    "select": _select,
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    "unbind": lambda call: [call.x.select(call.dim, i) for i in range(call.x.shape[call.dim])],
    "stack": lambda call: torch.cat([part.unsqueeze(call.dim) for part in call.x], call.dim),
    "repeat": _repeat,
    "roll": _roll,
    "unfold": _unfold,
    "index_select": lambda call: _along(call.x, call.dim, call.index.reshape(-1)),
    "index_put": _index_put,
    "one_hot": _one_hot,
    "tril": functools.partial(_triangle, torch.le),
    "triu": functools.partial(_triangle, torch.ge),
    "max": functools.partial(_extreme, is_max=True),
    "min": functools.partial(_extreme, is_max=False),
    **dict.fromkeys(("sort", "topk"), _sort),
    **{
        f"{name}_pad{sides}d": functools.partial(_edge_pad, reflects=name == "reflection")
        for name in ("reflection", "replication")
        for sides in (1, 2, 3)
    },
    **{
        f"adaptive_{name}_pool{sides}d": functools.partial(
            _adaptive, sides=sides, is_max=name == "max"
        )
        for name in ("avg", "max")
        for sides in (1, 2, 3)
    },
    "addmm": lambda call: call.beta * call.x + call.alpha * (call.mat1 @ call.mat2),
    "baddbmm": lambda call: call.beta * call.x + call.alpha * (call.batch1 @ call.batch2),
    "addcmul": lambda call: call.x + call.value * call.tensor1 * call.tensor2,
    "lerp": lambda call: call.x + call.weight * (call.end - call.x),
    "norm": lambda c: torch.linalg.vector_norm(
        c.x, 2 if c.p is None else c.p, c.dim, bool(c.keepdim)
    ),
    "cdist": _cdist,
    "log2": lambda call: call.x.log() / math.log(2),
    "log10": lambda call: call.x.log() / math.log(10),
    "tan": lambda call: call.x.sin() / call.x.cos(),
    "atan": lambda call: call.x.atan2(torch.ones(())),
    "isinf": lambda call: call.x.abs() == math.inf,
    "nan_to_num": _nan_to_num,
    "celu": lambda call: call.alpha * functional.elu(call.x / call.alpha),
    "_prelu_kernel": lambda call: torch.where(call.x > 0, call.x, call.x * call.weight),
    "threshold": lambda call: call.x.masked_fill(call.x <= call.threshold, call.value),
    "glu": lambda c: (halves := c.x.chunk(2, c.dim))[0] * halves[1].sigmoid(),
    "rms_norm": _rms_norm,
    "_weight_norm": lambda c: c.x * (c.g / torch.norm_except_dim(c.x, 2, c.dim)),
    "feature_dropout": _feature_dropout,
    "scaled_dot_product_attention": _attention,
}
"""By the operator's name in `torch.ops.aten`. PyTorch has rewrites of its own for many more."""
