"""A shelf in a checkpoint: its layout in the manifest, and its arrays as shards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollwright.experience.replay.assembly import Parts
from rollwright.experience.replay.frames import Framing
from rollwright.experience.replay.shelf import Shelf, extras_of
from rollwright.experience.replay.store import Store
from rollwright.maths.layout import Spaces
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.shards import from_shards, to_shards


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


def saved_store(layout: Mapping[str, Any], spaces: Spaces) -> Store:
    """The store that was saved."""
    framings = tuple(
        each and Framing(leaf.shape, leaf.stored_dtype, int(each[0]), bool(each[1]))
        for leaf, each in zip(spaces.observation.leaves, layout["framings"], strict=True)
    )
    store = Store(spaces, int(layout["capacity"]), framings, int(layout["planes"]))
    if min(store.capacity, store.planes) < 1:
        raise ValueError("its replay has no rows")
    return store


def unpack(layout: Mapping[str, Any], shards: Iterable[Arrays], shelf: Shelf) -> None:
    """Fill an empty shelf whose store is the saved one.

    If its sampler is of another kind, it meets the rows as if they had just been added.
    """
    if (arrays := layout["arrays"]) is None:
        return
    extras = tuple((name, tuple(shape), dtype) for name, shape, dtype in arrays["extras"])
    is_same = layout["sampler"] == type(shelf.parts.sampler).__name__
    plain = shelf if is_same else Shelf(shelf.store, Parts(), shelf.seed, shelf.device)
    plain.allocate(extras, int(arrays["envs"]), arrays["frames"])
    zeros, plain.contents = plain.filled, None
    wanted = (s for s in shards if is_same or not any(n.startswith("sampler") for n in s))
    shelf.contents = from_shards(zeros, wanted)
    shelf.check(arrays["frames"])
    if not is_same:
        shelf.restart_sampler()
