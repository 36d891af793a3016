"""What crosses the border to an environment: read it into tidy arrays, and check it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Leaf
from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected, checked


def _up_to(most: int, advice: str = "") -> Check:
    def check(value: Any) -> int:
        if (count := checks.count()(value)) > most:
            raise Expected(f"at most {most:,}{advice}")
        return int(count)

    return check


def episode_steps(value: Any) -> int | None:
    """A checked `max_episode_steps`. As in Gymnasium, −1 is no limit."""
    if value is None or value == -1:
        return None
    return int(checked("max_episode_steps", value, checks.count()))


COMPILED_COPIES = _up_to(2**22)
HOST_COPIES = _up_to(2**14, " for environments that are not compiled")
PROCESSES = _up_to(2**10, " with a process for each")
FRAMES = _up_to(2**10)
SIDE = _up_to(2**12)
"""Of a picture, in pixels."""
OPTIONS = _up_to(2**16)
"""A task's bits or arms."""


Array = NDArray[Any]
_SCALARS = (float, int, np.floating, np.bool_)
_INTEGERS = (int, np.int64, np.int32)
_FEW = 32  # up to this many numbers, Python's arithmetic is quicker than a call into NumPy
_MOST_SQUARED = 2**13  # numbers, beyond which BLAS would share a product among threads


def read_observation(layout: Layout, value: Any, batch: tuple[int, ...] = ()) -> Any:
    """A fresh copy of an observation, in the host's types."""
    if not layout.is_nested:  # the common case, on the path of every environment's step
        return _read_leaf(batch, layout.leaves[0], value)
    return layout.join([_read_leaf(batch, leaf, leaf.pick(value)) for leaf in layout.leaves])


def _read_leaf(batch: tuple[int, ...], leaf: Leaf, value: Any) -> Array:
    shape = batch + leaf.shape
    if type(value) is np.ndarray and value.dtype is leaf.host_dtype and value.shape == shape:
        return value.copy()
    if leaf.discrete and not shape and type(value) in _INTEGERS and 0 <= value < 2**31:
        return np.array(value, leaf.host_dtype)
    array = read_numbers(leaf.label, value, shape, batch)
    if leaf.host_dtype.kind == "f" or leaf.host_dtype == array.dtype:
        return array.astype(leaf.host_dtype)
    with np.errstate(invalid="ignore"):
        stored = array.astype(leaf.host_dtype)
    if (changed := stored != array).any():
        raise SpaceError(f"{leaf.label} holds {array[changed][0]}, which is not {leaf.dtype}")
    return stored


def read_any(label: str, value: Any) -> Array:
    """`value` as an array of numbers."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise SpaceError(f"{label} is ragged") from None
    if array.dtype.kind not in "biuf":
        raise SpaceError(f"{label} is not numeric: {value!r:.60}")
    return array


def read_numbers(
    label: str, value: Any, shape: tuple[int, ...], batch: tuple[int, ...] = ()
) -> Array:
    """`value` as an array of this shape. A lone number may come with or without axes."""
    array = read_any(label, value)
    if array.shape == shape:
        return array
    if array.size == np.prod(shape) == np.prod(batch):
        return array.reshape(shape)
    raise SpaceError(f"{label} has shape {array.shape}, but should have shape {shape}")


def read_scalar(label: str, value: Any) -> float:
    """A reward, a flag or an info number."""
    if isinstance(value, _SCALARS):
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
    return isinstance(mask, tuple) and layout.is_nested and not np.isscalar(mask[0])


def _flat_flags(mask: Any, batch: tuple[int, ...]) -> Array:
    if not batch and isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_flat_flags(part, batch) for part in mask])
    flags = np.asarray(mask)
    if flags.dtype.kind not in "biuf" or not ((flags == 0) | (flags == 1)).all():
        raise ValueError
    return flags.astype(bool).reshape(*batch, -1)


def stack(layout: Layout, values: Sequence[Any]) -> Any:
    """One batch from each environment's arrays, which it may take over."""
    if not layout.is_nested:
        return _stack_leaf(values)
    return layout.join(map(_stack_leaf, zip(*map(layout.split, values), strict=True)))


def _stack_leaf(arrays: Sequence[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else np.array(arrays)


def take(layout: Layout, batch: Any, index: Any) -> Any:
    """One environment's part of a batch."""
    return layout.map(lambda _, array: array[index], batch) if layout.is_nested else batch[index]


def action_for_environment(layout: Layout, action: Any) -> Any:
    """A fresh copy of a policy's action, within its bounds and of its declared type."""
    return layout.map(clip_action, action)


def action_clipper(layout: Layout, n_envs: int) -> Callable[[Any], Any]:
    """The same for many batches. NumPy is twice as quick with bounds of a batch's own shape."""
    if layout.is_nested:
        return functools.partial(action_for_environment, layout)
    (leaf,) = layout.leaves
    low, high = (np.repeat(bound[None], n_envs, 0) for bound in (leaf.low, leaf.high))
    return functools.partial(clip_action, dataclasses.replace(leaf, low=low, high=high))


def clip_action(leaf: Leaf, array: Any, numpy: Any = np) -> Any:
    """One leaf of that. Compiled code passes `jax.numpy`."""
    if leaf.discrete:
        return numpy.array(array, leaf.dtype)
    if leaf.dtype.kind != "f":
        array = numpy.rint(array)
    return numpy.asarray(numpy.minimum(numpy.maximum(array, leaf.low), leaf.high), leaf.dtype)


def _is_moderate(batch: Array) -> bool:
    """A quick proof that these are numbers which float32 holds. Without it, they still may be."""
    if batch.size <= _FEW:
        return math.hypot(*batch.ravel().tolist()) < 1e38
    return batch.size <= _MOST_SQUARED and float(np.vdot(batch, batch)) < 1e38


def check_finite(label: str, batch: Array) -> None:
    """Refuse NaN and infinity, naming the first environment that has one."""
    if not _is_moderate(batch) and not (finite := np.isfinite(batch)).all():
        env = int(np.argwhere(~finite)[0, 0])
        raise EnvError(f"{label} is {'NaN' if np.isnan(batch[env]).any() else 'infinite'}", env)


def check_observation(layout: Layout, batch: Any) -> None:
    """Refuse non-finite numbers, and discrete values outside their space."""
    for leaf in layout.leaves:
        array = leaf.pick(batch) if layout.is_nested else batch
        if leaf.discrete:
            _check_choices(leaf, array)
        elif not (leaf.is_image or _is_moderate(array)):
            check_finite(leaf.label, array.astype(np.float32) if leaf.is_wide else array)


def _check_choices(leaf: Leaf, batch: Array) -> None:
    if (
        batch.ndim == 1 and batch.size and not leaf.shape
    ):  # Python compares a few numbers sooner than NumPy
        choices = batch.tolist()
        if leaf.low.item() <= min(choices) and max(choices) <= leaf.high.item():
            return
    if (outside := (batch < leaf.low) | (batch > leaf.high)).any():
        env = int(np.argwhere(outside)[0, 0])
        raise EnvError(f"{leaf.label} is {batch[env]}, outside its space", env)


def check_mask(layout: Layout, batch: Array | None) -> None:
    """Refuse a mask that leaves some choice with no option."""
    if batch is not None and not (possible := has_options(layout, batch)).all():
        raise EnvError("the action mask is empty: it allows no action", int(possible.argmin()))


def has_options(layout: Layout, mask: Any) -> Any:
    """Whether every choice has a legal option, for each row of a NumPy or JAX mask."""
    ends = np.cumsum(layout.options)
    each = (mask[..., end - n : end].any(-1) for n, end in zip(layout.options, ends, strict=True))
    return functools.reduce(lambda left, right: left & right, each)
