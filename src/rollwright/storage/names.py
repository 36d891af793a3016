"""What the fields of the library's records and networks are called in files.

An array's name is its path through a pytree, such as `networks.actor.weight`. Those names are in
checkpoints and in `get_parameters`, so they never change. To rename a field in the code, add a line
to `STORED`. The tests' old checkpoints stop opening if that is forgotten.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

STORED: dict[str, str] = {
    "Contents.base_key": "origin",
    "EnvRecord.env_id": "id",
}
"""From `Class.field`, which covers subclasses too. Any other field is stored under its own name."""


@functools.lru_cache(maxsize=4096)
def stored(kind: type, field: str) -> str:
    """What files call this field of this class."""
    ours = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("rollwright."))
    return next((STORED[key] for name in ours if (key := f"{name}.{field}") in STORED), field)


def to_stored(kind: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A record's fields, under their stored names."""
    return {stored(kind, name): value for name, value in fields.items()}


def from_stored(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `to_stored`, for a dataclass or a named tuple."""
    fields = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    own = {stored(kind, name): name for name in fields}
    return {own.get(name, name): value for name, value in values.items()}
