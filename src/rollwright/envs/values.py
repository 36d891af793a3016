"""What crosses the border to an environment: read it into tidy arrays, and check it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Leaf

Array = NDArray[Any]


def read_observation(layout: Layout, value: Any, batch: tuple[int, ...] = ()) -> list[Array]:
    """Fresh copies of an observation's leaves, in their stored types."""
    return [_read_leaf(leaf, leaf.pick(value), batch) for leaf in layout.leaves]


def _read_leaf(leaf: Leaf, value: Any, batch: tuple[int, ...]) -> Array:
    array = read_numbers(leaf.label, value, batch + leaf.shape, batch)
    if array.dtype == leaf.stored_dtype:
        return array.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        stored = array.astype(leaf.stored_dtype)
    if stored.dtype.kind != "f" and (stored != array).any():
        raise SpaceError(
            f"{leaf.label} holds {array[stored != array][0]}, which is not {leaf.dtype}"
        )
    return stored


def read_numbers(
    label: str, value: Any, shape: tuple[int, ...], batch: tuple[int, ...] = ()
) -> Array:
    """`value` as an array of this shape. A lone number may come with or without axes."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise SpaceError(f"{label} is ragged") from None
    if array.dtype.kind not in "biuf":
        raise SpaceError(f"{label} is not numeric: {value!r:.60}")
    if array.shape == shape:
        return array
    if array.size == np.prod(shape) == np.prod(batch):
        return array.reshape(shape)
    raise SpaceError(f"{label} has shape {array.shape}, but should have shape {shape}")


def read_scalar(label: str, value: Any) -> float:
    """A reward, a flag or an info number."""
    if isinstance(value, float | int | np.floating | np.bool_):
        return float(value)
    return float(read_numbers(label, value, ()))


def read_mask(layout: Layout, mask: Any, batch: tuple[int, ...] = ()) -> Array:
    """One flag for each option of each discrete element, from a flat or a nested mask."""
    if not layout.options:
        raise SpaceError(f"an action mask needs discrete actions, but they are {layout.space}")
    try:
        parts = [mask]
        if isinstance(mask, Mapping) or _nests_like(layout, mask):
            parts = [leaf.pick(mask) for leaf in layout.leaves if leaf.discrete]
        flat = np.concatenate([_flat_flags(part, batch) for part in parts], -1)
    except (ValueError, TypeError):
        raise SpaceError(f"the action mask does not fit the actions {layout.space}") from None
    if flat.shape[-1] != sum(layout.options):
        raise SpaceError(
            f"the action mask has {flat.shape[-1]} entries, but {layout.space} needs "
            f"{sum(layout.options)}, one for each option"
        )
    return flat


def _nests_like(layout: Layout, mask: Any) -> bool:
    return isinstance(mask, tuple) and layout.space.shape is None and not np.isscalar(mask[0])


def _flat_flags(mask: Any, batch: tuple[int, ...]) -> Array:
    if not batch and isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_flat_flags(part, batch) for part in mask])
    flags = np.asarray(mask)
    if flags.dtype.kind not in "biuf" or not ((flags == 0) | (flags == 1)).all():
        raise ValueError
    return flags.astype(bool).reshape(*batch, -1)


def stack(layout: Layout, rows: Sequence[Sequence[Array]]) -> Any:
    """One batched observation from each environment's leaves."""
    return layout.join(map(np.array, zip(*rows, strict=True)))


def take(layout: Layout, batch: Any, index: Any) -> Any:
    """One environment's part of a batched value."""
    return layout.join(array[index] for array in layout.split(batch))


def action_for_environment(layout: Layout, action: Any) -> Any:
    """A fresh copy of a policy's action, within its bounds and of its declared type."""
    return layout.join(_bounded(leaf, np.asarray(array)) for leaf, array in layout.pairs(action))


def _bounded(leaf: Leaf, array: Array) -> Array:
    if leaf.discrete:
        return array.astype(leaf.dtype)
    if leaf.dtype.kind != "f":
        array = np.rint(array)
    bounded: Array = np.minimum(np.maximum(array, leaf.low), leaf.high)
    return np.asarray(bounded, leaf.dtype)


def check_finite(label: str, batch: Array) -> None:
    """Refuse NaN and infinity, naming the first environment that has one."""
    finite = np.isfinite(batch)
    if not finite.all():
        env = int(np.argwhere(~finite)[0, 0])
        raise EnvError(f"{label} is {'NaN' if np.isnan(batch[env]).any() else 'infinite'}", env)


def check_observation(layout: Layout, batch: Any) -> None:
    """Refuse non-finite numbers, and discrete values outside their space."""
    for leaf, array in layout.pairs(batch):
        if leaf.discrete:
            outside = (array < leaf.low) | (array > leaf.high)
            if outside.any():
                env = int(np.argwhere(outside)[0, 0])
                raise EnvError(f"{leaf.label} is {array[env]}, outside its space", env)
        elif array.dtype.kind == "f":
            check_finite(leaf.label, array)


def check_mask(layout: Layout, batch: Array | None) -> None:
    """Refuse a mask that leaves some choice with no option."""
    if batch is not None and not (possible := has_options(layout, batch)).all():
        raise EnvError("the action mask is empty: it allows no action", int(possible.argmin()))


def has_options(layout: Layout, mask: Any) -> Any:
    """Whether every choice has a legal option, for each row of a NumPy or JAX mask."""
    ends = np.cumsum(layout.options)
    each = (mask[..., end - n : end].any(-1) for n, end in zip(layout.options, ends, strict=True))
    return functools.reduce(lambda left, right: left & right, each)
