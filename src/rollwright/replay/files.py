"""A shelf in a checkpoint: its layout in the manifest, and its arrays as shards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from rollwright.errors import SettingError, StorageError
from rollwright.maths.layout import Leaf, Spaces
from rollwright.replay.frames import Framing
from rollwright.replay.sampling import Parts
from rollwright.replay.shelf import Shelf, extras_of
from rollwright.replay.store import Store
from rollwright.settings import checks
from rollwright.settings.declaration import Missing, checked
from rollwright.settings.plain import from_plain, refuse_misplaced, to_plain
from rollwright.storage import manifests
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting, opened, write
from rollwright.storage.shards import from_shards, to_shards

_MOST_STEPS = 2**16  # in a sampled transition


def pack(shelf: Shelf) -> tuple[dict[str, Any], Iterator[Arrays]]:
    """What describes the contents, and the shards that hold them."""
    store, contents = shelf.store, shelf.contents
    layout: dict[str, Any] = {
        "capacity": store.capacity,
        "planes": store.planes,
        "framings": [each and [each.depth, each.stacked_last] for each in store.framings],
        "in_order": shelf.parts.in_order,
        "sampler": type(shelf.parts.sampler).__name__,
        "arrays": None,
    }
    if contents is not None:
        layout["arrays"] = {
            "extras": extras_of(contents.rows, axes=1),
            "envs": len(contents.lanes.step),
            "frames": shelf.frame_sizes(),
        }
    return layout, to_shards(contents, shelf.rows_in_use())


def saved_spaces(checkpoint: Checkpoint) -> Spaces:
    """The spaces that the agent or the replay was made for."""
    descriptions, bounds = checkpoint.manifest["spaces"], checkpoint.parts["spaces"]
    return Spaces.of(*stored_spaces.rebuild(descriptions, bounds))


def saved_layout(checkpoint: Checkpoint, path: Target) -> Mapping[str, Any]:
    """What `pack` said of the replay, in its own file or in an agent's."""
    if (layout := checkpoint.manifest.get("replay")) is None:
        raise StorageError(f"{path} holds no replay.")
    return layout


def saved_store(layout: Mapping[str, Any], spaces: Spaces) -> Store:
    """The store that was saved."""
    pairs = zip(spaces.observation.leaves, layout["framings"], strict=True)
    framings = tuple(None if each is None else _framing(leaf, *each) for leaf, each in pairs)
    capacity, planes = (manifests.count(layout[name], name, 1) for name in ("capacity", "planes"))
    return Store(spaces, capacity, framings, planes)


def _framing(leaf: Leaf, depth: Any, stacked_last: Any) -> Framing:
    side = leaf.shape[-1 if stacked_last else 0] if leaf.shape else 1
    if side % manifests.count(depth, "depth of frames", 1):
        raise ValueError(f"{leaf.label} is not {depth} frames deep")
    return Framing(leaf.shape, leaf.stored_dtype, depth, bool(stacked_last))


def unpack(layout: Mapping[str, Any], shards: Iterable[Arrays], shelf: Shelf) -> None:
    """Fill an empty shelf whose store is the saved one.

    If its sampler is of another kind, it meets the rows as if they had just been added.
    """
    if (arrays := layout["arrays"]) is None:
        return
    extras = tuple((name, tuple(shape), dtype) for name, shape, dtype in arrays["extras"])
    is_same = layout["sampler"] == type(shelf.parts.sampler).__name__
    plain = shelf if is_same else Shelf(shelf.store, Parts(), shelf.seed, shelf.device)
    plain.allocate(
        extras, manifests.count(arrays["envs"], "count of environments"), arrays["frames"]
    )
    zeros, plain.contents = plain.filled, None
    wanted = (s for s in shards if is_same or not any(n.startswith("sampler") for n in s))
    shelf.contents = from_shards(zeros, wanted)
    shelf.check(arrays["frames"])
    if not is_same:
        shelf.restart_sampler()


class SavedBuffer(NamedTuple):
    """What a replay's own file holds."""

    shelf: Shelf
    n_steps: int
    gamma: float
    samples: int
    """How many batches have been drawn."""


def save(path: Target, buffer: SavedBuffer) -> None:
    """Write a replay to a file of its own, a piece at a time."""
    tables: Arrays = {}
    bounds: Arrays = {}
    shelf, n_steps, gamma, samples = buffer
    checked("A saved replay's n_steps", n_steps, checks.count(1, _MOST_STEPS))
    layout, shards = pack(shelf)
    manifest = {
        "kind": "replay",
        "spaces": [stored_spaces.describe(each.space, bounds) for each in shelf.store.spaces],
        "learner": to_plain({"replay": shelf.parts, "n_steps": n_steps, "gamma": gamma}, tables),
        "seed": shelf.seed,
        "samples": samples,
        "replay": layout,
    }
    write(path, Checkpoint(manifest, {"spaces": bounds, "schedules": tables}, shards))


def load(path: Target, replay: Any) -> SavedBuffer:
    """Undo `save`, or read an agent's replay. `replay` replaces the saved parts unless None."""
    with opened(path) as saved, interpreting(path):
        manifest, layout = saved.manifest, saved_layout(saved, path)
        settings = from_plain(manifest["learner"], saved.parts["schedules"])
        parts = checked("replay", replay or settings["replay"], Parts.coerce)
        for part in (part for part in parts.values().values() if isinstance(part, Missing)):
            raise SettingError(f"Files hold no code. Pass replay={part.name}(...) again.")
        refuse_misplaced(parts)
        store = saved_store(layout, saved_spaces(saved))
        if (any(store.framings) and not parts.in_order) or (store.planes > 1 and parts.in_order):
            raise SettingError("To change the keeper, load the replay and extend another.")
        n_steps = manifests.count(settings["n_steps"], "n_steps", 1, _MOST_STEPS)
        gamma = checked("gamma", settings["gamma"], checks.number(0, 1))
        seed = checked("seed", manifest["seed"], checks.count(0))
        shelf = Shelf(store, parts, seed, jax.devices()[0])
        unpack(layout, saved.shards, shelf)
        samples = manifests.count(manifest.get("samples", 0), "count of samples")
        return SavedBuffer(shelf, n_steps, gamma, samples)


def load_rows(path: Target) -> Shelf:
    """Only the rows, which need none of the saved parts' code."""
    with opened(path) as saved, interpreting(path):
        layout = saved_layout(saved, path)
        shelf = Shelf(saved_store(layout, saved_spaces(saved)), Parts(), 0, jax.devices()[0])
        unpack(layout, saved.shards, shelf)
        return shelf
