"""A Gymnasium space as a hashable list of array leaves. Imports NumPy, but not JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from rollwright.errors import SpaceError, unknown

WIDEST = 1e30
"""Many environments write the largest float32 for infinity. Any range beyond this means that."""


def is_bounded(low: ArrayLike, high: ArrayLike) -> NDArray[np.bool_]:
    """For each element, whether its range is finite."""
    return np.asarray(high, np.float64) / 2 - np.asarray(low, np.float64) / 2 < WIDEST / 2


Path = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One Box, Discrete, MultiDiscrete or MultiBinary, with inclusive bounds for each element."""

    path: Path
    label: str
    dtype: np.dtype[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    discrete: bool

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> int:
        return self.low.size

    @property
    def options(self) -> NDArray[np.int64]:
        """How many values each element of a discrete leaf can take."""
        return (self.high.astype(np.int64) - self.low + 1).ravel()

    @functools.cached_property
    def is_image(self) -> bool:
        """Whether this is a three-dimensional Box of bytes from 0 to 255."""
        pixels = self.dtype == np.uint8 and len(self.shape) == 3 and not self.discrete
        return bool(pixels and (self.low == 0).all() and (self.high == 255).all())

    @functools.cached_property
    def is_wide(self) -> bool:
        """Whether this is a Box whose numbers float32 cannot all hold."""
        return not (self.discrete or np.can_cast(self.dtype, np.float32))

    @functools.cached_property
    def host_dtype(self) -> np.dtype[Any]:
        """The type of observations outside compiled code."""
        return np.dtype(np.float64) if self.is_wide else self.stored_dtype

    @functools.cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        """The type of observations in compiled code: 32 bits at most, and bytes stay bytes."""
        if self.discrete:
            return np.dtype(np.int32)
        return self.dtype if self.dtype == np.uint8 else np.dtype(np.float32)

    def lies_under(self, keys: Collection[str]) -> bool:
        """Whether one of these keys leads to it."""
        return any(step in keys for step in self.path)

    def stand_in(self, batch: tuple[int, ...]) -> NDArray[Any]:
        """A value within its bounds, for where none is known and none matters."""
        value = np.clip(0, self.low, self.high).astype(self.stored_dtype)
        return np.broadcast_to(value, (*batch, *self.shape))

    def pick(self, value: Any) -> Any:
        """This leaf of a nested value."""
        try:
            for step in self.path:
                value = value[step]
        except (KeyError, IndexError, TypeError):
            raise SpaceError(f"{self.label} is missing") from None
        return value

    def batch_shape(self, array: Any) -> tuple[int, ...]:
        """The axes of `array` that come before this leaf's own."""
        return tuple(array.shape[: array.ndim - len(self.shape)])


class Layout:
    """The leaves of a space, and how to take values apart and put them together.

    Values inside the library are nested like the space: dictionaries and tuples of arrays.
    """

    def __init__(self, space: spaces.Space[Any], role: str) -> None:
        self.space, self.role = space, role
        self.leaves = tuple(_leaves(space, (), role))
        self.is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.is_wide = any(leaf.is_wide for leaf in self.leaves)
        if not self.leaves:
            raise SpaceError(f"The {role} space {space} is empty.")
        self.identity = tuple(
            (leaf.label, leaf.discrete, leaf.dtype, leaf.shape, _bounds(leaf))
            for leaf in self.leaves
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def split(self, value: Any) -> list[Any]:
        """The leaves of a nested value, in order."""
        return [leaf.pick(value) for leaf in self.leaves] if self.is_nested else [value]

    def join(self, arrays: Iterable[Any]) -> Any:
        """Nest leaves like the space."""
        return _nest(self.space, iter(arrays))

    def map(self, function: Callable[[Leaf, Any], Any], value: Any) -> Any:
        """A nested value with `function(leaf, part)` in place of each part."""
        if not self.is_nested:  # the common case, on the path of every host step
            return function(self.leaves[0], value)
        return self.join(function(leaf, leaf.pick(value)) for leaf in self.leaves)

    def pairs(self, value: Any) -> Iterator[tuple[Leaf, Any]]:
        """Each leaf with its part of a nested value."""
        return ((leaf, leaf.pick(value)) for leaf in self.leaves)

    def without(self, keys: Collection[str]) -> "Layout":
        """The layout of the space without these keys, in a Dict at any depth."""
        if not keys:
            return self
        known = [step for leaf in self.leaves for step in leaf.path if isinstance(step, str)]
        if not known:
            raise SpaceError(f"critic_only needs a Dict {self.role} space, not {self.space}.")
        if missing := {*keys} - {*known}:
            raise SpaceError(unknown("critic_only key", min(missing), dict.fromkeys(known)))
        if all(leaf.lies_under(keys) for leaf in self.leaves):
            raise SpaceError(f"critic_only leaves the actor nothing of {self.space}.")
        return Layout(_pruned(self.space, keys), self.role)

    def batch_shape(self, value: Any) -> tuple[int, ...]:
        """The leading axes of a nested value."""
        return self.leaves[0].batch_shape(self.leaves[0].pick(value))

    @functools.cached_property
    def options(self) -> tuple[int, ...]:
        """How many values each discrete element can take, in order."""
        return tuple(int(n) for leaf in self.leaves if leaf.discrete for n in leaf.options)

    @property
    def continuous_size(self) -> int:
        """How many elements the Box leaves have."""
        return sum(leaf.size for leaf in self.leaves if not leaf.discrete)


class Spaces(NamedTuple):
    """What an environment shows and takes."""

    observation: Layout
    action: Layout

    @classmethod
    def of(cls, observation_space: Any, action_space: Any) -> "Spaces":
        """Lay out both spaces, or refuse one by name."""
        return cls(Layout(observation_space, "observation"), Layout(action_space, "action"))

    def require(self, other: "Spaces", whose: str = "environment", own: str = "agent") -> None:
        """Refuse something with `other` spaces, for something with these."""
        for ours, theirs in zip(self, other, strict=True):
            if ours != theirs:
                raise SpaceError(
                    f"The {whose}'s {ours.role} space is {theirs.space}, "
                    f"but the {own}'s is {ours.space}."
                )


def _bounds(leaf: Leaf) -> bytes:
    return (np.stack([leaf.low, leaf.high]).astype(np.float64) + 0.0).tobytes()  # −0 is 0


def _leaves(space: Any, path: Path, role: str) -> Iterator[Leaf]:
    label = role + "".join(f"[{step!r}]" for step in path)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: Mapping[str, Any] | Sequence[Any] = space.spaces
        for step, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _leaves(part, (*path, step), role)
        return
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        low, high = np.array(space.start), np.array(int(space.start) + int(space.n) - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start.astype(np.int64) + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)
    else:
        raise SpaceError(
            f"{label} is a {type(space).__name__} space, which is not supported. Use Gymnasium's "
            "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    if math.prod(low.shape) == 0:
        raise SpaceError(f"{label} has no elements: its shape is {low.shape}.")
    discrete = not isinstance(space, spaces.Box)
    yield Leaf(path, label, np.dtype(space.dtype), np.asarray(low), np.asarray(high), discrete)


def _pruned(space: Any, keys: Collection[str]) -> Any:
    if isinstance(space, spaces.Dict):
        kept = [(name, _pruned(part, keys)) for name, part in space.items() if name not in keys]
        return spaces.Dict(kept)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_pruned(part, keys) for part in space)
    return space


def _nest(space: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _nest(part, arrays) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(part, arrays) for part in space.spaces)
    return next(arrays)


def flattened(leaf: Leaf, array: Any) -> Any:
    """A Box as it is, and every discrete element one-hot. It takes NumPy's arrays and JAX's."""
    flat = array.reshape(*leaf.batch_shape(array), leaf.size)
    if not leaf.discrete:
        return flat
    owners = np.repeat(np.arange(leaf.size), leaf.options)
    values = np.concatenate([np.arange(n) for n in leaf.options]) + leaf.low.ravel()[owners]
    return (flat[..., owners] == values).astype(np.float32)
