"""The folder of a discovery."""

from pathlib import Path
from typing import Any

from rollwright.errors import StorageError
from rollwright.regimes.catalog import load
from rollwright.settings.plain import to_plain
from rollwright.skills.chain import Chain

CHAIN = "chain.zip"


def chain_in(folder: Path, env: str, **settings: Any) -> Chain:
    """A new chain for an empty folder; or the one in it, if that was begun in the same way."""
    new, path = Chain(env, **settings), folder / CHAIN
    if not path.exists():
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise StorageError(
                f"{folder} already exists and is never overwritten. Choose another --out."
            )
        return new
    saved = load(path)
    if not isinstance(saved, Chain):
        raise StorageError(f"{path} is not a chain.")
    asked, held = ({"env": c.env_id, **to_plain(c.settings, {})} for c in (new, saved))
    free = ("verbose", "task", "max_frames") if saved.graph.task is None else ("verbose",)
    for name in (name for name in asked if name not in free and asked[name] != held[name]):
        raise StorageError(
            f"{folder} holds a chain whose {name} is {held[name]}, not {asked[name]}. Ask for the "
            "same to go on with it, or choose another --out."
        )
    new.stages = saved.stages
    return new
