"""Gymnasium spaces in a checkpoint: their structure as JSON, and their bounds as arrays."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces

from rollwright.storage import manifests
from rollwright.storage.checkpoint import Arrays
from rollwright.team import Team, TeamSpace, team_of

_MOST_BITS = 2**22  # of the MultiBinary spaces whose size no stored array vouches for
_FEW_BITS = 2**6


def describe(space: Any, arrays: Arrays) -> dict[str, Any]:
    """Describe a space, adding its bounds to `arrays`."""

    def kept(array: Any) -> str:
        arrays[name := str(len(arrays))] = np.asarray(array)
        return name

    if isinstance(space, spaces.Dict):
        parts = [[name, describe(part, arrays)] for name, part in space.spaces.items()]
        if (team := team_of(space)) is not None:
            return {"type": "Team", "parts": parts, "team": msgspec.to_builtins(team)}
        return {"type": "Dict", "parts": parts}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part, arrays) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": kept(space.low), "high": kept(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": space.n, "start": space.start, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": kept(space.nvec), "start": kept(space.start)}
    if math.prod(space.shape) > _FEW_BITS:
        return {"type": "MultiBinary", "n": space.n, "bits": kept(np.zeros(space.shape, bool))}
    return {"type": "MultiBinary", "n": space.n}


def rebuild(descriptions: Iterable[Any], arrays: Arrays) -> list[spaces.Space[Any]]:
    """Undo `describe`, for all the spaces of a file."""
    take, bits = dict(arrays).pop, 0  # no array serves twice, so the spaces cannot outgrow the file

    def space(description: Any) -> spaces.Space[Any]:
        nonlocal bits
        match description:
            case {"type": "Dict", "parts": parts}:
                return spaces.Dict([(_hashable(name), space(part)) for name, part in parts])
            case {"type": "Team", "parts": parts, "team": team}:
                named = [(name, space(part)) for name, part in parts]
                return TeamSpace(named, manifests.typed(team, Team, "team"))
            case {"type": "Tuple", "parts": parts}:
                return spaces.Tuple([space(part) for part in parts])
            case {"type": "Box", "low": low, "high": high}:
                return spaces.Box(take(low), take(high), dtype=arrays[low].dtype.type)
            case {"type": "Discrete", "n": n, "start": start, "dtype": str(dtype)}:
                return spaces.Discrete(n, start=start, dtype=np.dtype(dtype).type)
            case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
                return spaces.MultiDiscrete(take(nvec), arrays[nvec].dtype.type, start=take(start))
            case {"type": "MultiBinary", "n": n, "bits": held} if np.prod(n) == take(held).size:
                return spaces.MultiBinary(n if isinstance(n, int) else arrays[held].shape)
            case {"type": "MultiBinary", "n": n}:
                shape = n if isinstance(n, list) else [n]
                bits += math.prod(manifests.count(side, "MultiBinary size", 1) for side in shape)
                manifests.count(bits, "count of MultiBinary elements", most=_MOST_BITS)
                return spaces.MultiBinary(n)
        raise ValueError(f"it describes no known space: {description!r:.80}")

    return [space(description) for description in descriptions]


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
