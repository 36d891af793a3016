"""The spaces that SB3's file describes in text, and how an environment's line up with them."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollwright.errors import SettingError, SpaceError
from rollwright.maths.layout import Layout, Leaf

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
_ENTRY = re.compile(rf"'([^']*)'[:,] ({'|'.join(_KINDS)})\(")
_END_OF_BOX = re.compile(r"\(([\d, ]*)\), (\w+)\)")


class Part(NamedTuple):
    """What a network depends on, of a space or of one entry of a Dict."""

    kind: str
    sizes: tuple[int, ...]
    """The shape; but for Discrete and MultiDiscrete, the numbers of options."""
    is_bytes: bool = False

    def __str__(self) -> str:
        return f"{self.kind}{list(self.sizes)}{' of uint8' * self.is_bytes}"

    @property
    def width(self) -> int:
        """How many numbers SB3 flattens it to."""
        return sum(self.sizes) if self.kind.endswith("Discrete") else math.prod(self.sizes)


Parts = dict[str | None, Part]
"""By key, in SB3's order. A space that is not a Dict has the one key None."""


def described(saved: Mapping[str, Any]) -> Parts:
    """The parts of a saved space."""
    kind = saved[":type:"].rstrip("'>").rpartition(".")[2]
    if kind == "Dict":
        _, *pieces = _ENTRY.split(saved["spaces"])
        return {
            key: _printed(kind, text)
            for key, kind, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
        }
    if kind not in _KINDS:
        raise ValueError(f"it has a {kind} space")
    field = {"Discrete": "n", "MultiDiscrete": "nvec"}.get(kind)
    sizes = saved[field] if field else saved.get("_shape", saved.get("shape"))
    return {None: Part(kind, _counts(sizes), kind == "Box" and saved["dtype"] == "uint8")}


def _printed(kind: str, text: str) -> Part:
    if kind == "Box":
        shape, dtype = _END_OF_BOX.findall(text)[0]
        return Part(kind, _counts(shape), dtype == "uint8")
    return Part(kind, _counts(re.split(r"\)|start=|dtype=", text)[0]))


def _counts(value: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(value))))


def numbers(text: Any) -> Any:
    """The flat array that NumPy printed, or None if it left some of it out."""
    if "..." in str(text):
        return None
    return np.array(re.sub(r"[\[\],]", " ", str(text)).split(), float)


def rebuilt(saved: Mapping[str, Any], role: str, widest: int) -> spaces.Space[Any]:
    """The space from its text alone, if all of it is there."""
    part = described(saved).get(None)
    if part is not None and part.width <= widest:
        if part.kind == "Discrete":
            return spaces.Discrete(part.sizes[0], start=int(saved.get("start", 0)))
        if part.kind == "MultiDiscrete":
            start = numbers(saved.get("start", [0] * len(part.sizes)))
            return spaces.MultiDiscrete(list(part.sizes), start=start)
        if part.kind == "MultiBinary":
            return spaces.MultiBinary(part.sizes)
        low, high = numbers(saved["low"]), numbers(saved["high"])
        if low is not None and high is not None and len(part.sizes) < 3:  # SB3 transposes images
            low, high = (end.astype(saved["dtype"]).reshape(part.sizes) for end in (low, high))
            return spaces.Box(low, high, dtype=low.dtype)
    raise SettingError(
        f"SB3's file does not spell out this {role} space. Pass env=... to load(), or {role}_space."
    )


def key_of(leaf: Leaf) -> Any:
    """Where a leaf is, among `Parts`."""
    return leaf.path[0] if leaf.path else None


def require_fit(saved: Mapping[str, Any], layout: Layout, *, any_bounds: bool = False) -> None:
    """Refuse a space in which SB3's network would mean something else."""
    theirs, ours = described(saved), {}
    for leaf in layout.leaves:
        key = key_of(leaf)
        space = layout.space if key is None else layout.space[key]  # type: ignore[index]
        kind = next((kind for kind in _KINDS if isinstance(space, getattr(spaces, kind))), "nested")
        sizes = tuple(leaf.options.tolist()) if kind.endswith("Discrete") else leaf.shape
        ours[key] = Part(kind, sizes, kind == "Box" and leaf.dtype == np.uint8)
        if leaf.is_image and ours[key] != theirs.get(key):
            ours[key] = ours[key]._replace(sizes=(sizes[2], *sizes[:2]))
        if leaf.discrete and leaf.low.any():
            raise SpaceError(f"{leaf.label} does not start at 0, which SB3 takes no account of.")
    if ours != theirs:
        listing = ", ".join(
            f"{key}: " * (key is not None) + str(part) for key, part in theirs.items()
        )
        raise SpaceError(
            f"The environment's {layout.role} space is {layout.space}, "
            f"but SB3's agent has {listing}."
        )
    if layout.role == "action" and theirs[None].kind == "Box" and not any_bounds:
        for end in ("low", "high"):
            bound, own = numbers(saved[end]), getattr(layout.leaves[0], end).ravel()
            if bound is not None and not np.allclose(bound, own, rtol=1e-6, atol=1e-7):
                raise SpaceError(
                    f"The environment's action space is {layout.space}, but SB3's agent has "
                    f"{end}={saved[end]}."
                )
