"""The folder of a discovery."""

from pathlib import Path
from typing import Any

from rollwright.errors import StorageError
from rollwright.experiments.claims import require_empty
from rollwright.regimes.catalog import load
from rollwright.settings.plain import to_plain
from rollwright.skills.chain import Chain


def chain_at(path: Path, env: str, **settings: Any) -> Chain:
    """A new chain for an empty folder; or the one in it, if that was begun in the same way."""
    new = Chain(env, **settings)
    if not path.exists():
        require_empty(path.parent)
        return new
    saved = load(path)
    if not isinstance(saved, Chain):
        raise StorageError(f"{path} is not a chain.")
    asked, held = ({"env": c.env_id, **to_plain(c.settings, {})} for c in (new, saved))
    free = ("verbose", "task", "max_frames") if saved.task_agent is None else ("verbose",)
    for name in (name for name in asked if name not in free and asked[name] != held[name]):
        raise StorageError(
            f"{path.parent} holds a chain whose {name} is {held[name]}, not {asked[name]}. Ask "
            "for the same to go on with it, or choose another --out."
        )
    return Chain.load(path, env, **settings)
