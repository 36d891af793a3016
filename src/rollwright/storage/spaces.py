"""Gymnasium spaces in a checkpoint: their structure as JSON, and their bounds as arrays."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollwright.storage.checkpoint import Arrays


def describe(space: Any, arrays: Arrays) -> dict[str, Any]:
    """Describe a space, adding its bounds to `arrays`."""

    def kept(array: Any) -> str:
        arrays[name := str(len(arrays))] = np.asarray(array)
        return name

    if isinstance(space, spaces.Dict):
        parts = [[name, describe(part, arrays)] for name, part in space.spaces.items()]
        return {"type": "Dict", "parts": parts}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part, arrays) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": kept(space.low), "high": kept(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": space.n, "start": space.start, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": kept(space.nvec), "start": kept(space.start)}
    return {"type": "MultiBinary", "n": space.n}


def rebuild(description: dict[str, Any], arrays: Arrays) -> spaces.Space[Any]:
    """Undo `describe`."""
    match description:
        case {"type": "Dict", "parts": parts}:
            return spaces.Dict([(name, rebuild(part, arrays)) for name, part in parts])
        case {"type": "Tuple", "parts": parts}:
            return spaces.Tuple(rebuild(part, arrays) for part in parts)
        case {"type": "Box", "low": low, "high": high}:
            return spaces.Box(arrays[low], arrays[high], dtype=arrays[low].dtype.type)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=np.dtype(dtype).type)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(arrays[nvec], arrays[nvec].dtype.type, start=arrays[start])
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
    raise ValueError(f"it describes no known space: {description!r:.80}")
