"""A replay in a checkpoint: its layout in the manifest, and its arrays as shards."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.compilation.devices import default_device
from rollwright.errors import SettingError, StorageError
from rollwright.maths.layout import Leaf, Spaces
from rollwright.replay.allocation import Allocator, FrameSizes
from rollwright.replay.frames import Frames, Framing
from rollwright.replay.sampling import Parts
from rollwright.replay.store import Contents, Store, extras_of
from rollwright.settings import checks
from rollwright.settings.declaration import Missing, checked
from rollwright.settings.plain import from_plain, refuse_misplaced, to_plain
from rollwright.storage import manifests
from rollwright.storage import spaces as stored_spaces
from rollwright.storage.checkpoint import Arrays, Checkpoint, Target, interpreting, opened, write
from rollwright.storage.trees import from_shards, to_shards

_MOST_STEPS = 2**16  # in a sampled transition

Packed = tuple[dict[str, Any], Iterator[Arrays]]
"""A layout, and shards."""


def pack(store: Store, parts: Parts, contents: Contents | None) -> Packed:
    """What describes the contents, and the shards that hold them."""
    layout: dict[str, Any] = {
        "capacity": store.capacity,
        "planes": store.planes,
        "framings": [each and [each.depth, each.stacked_last] for each in store.framings],
        "in_order": parts.in_order,
        "sampler": type(parts.sampler).__name__,
        "arrays": None,
    }
    if contents is not None:
        layout["arrays"] = {
            "extras": extras_of(contents.rows, axes=1),
            "envs": len(contents.lanes.step),
            "frames": [_sizes_of(each) if each else None for each in contents.frames],
        }
    # A pool's later rows hold anything, and must stay out of the file.
    frames = enumerate(() if contents is None else contents.frames)
    used = {f"frames.{leaf}.pool": int(each.reached) for leaf, each in frames if each}
    return layout, to_shards(contents, used)


def _sizes_of(frames: Frames) -> list[int]:
    """The pool's length is not among them, since it suits one machine."""
    return [len(frames.marks), len(frames.homes), int(frames.reached)]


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


def has_sampler(layout: Mapping[str, Any], parts: Parts) -> bool:
    """Whether the file holds the state of a sampler of this kind."""
    return bool(layout["sampler"] == type(parts.sampler).__name__)


def unpack(
    layout: Mapping[str, Any], shards: Iterable[Arrays], allocator: Allocator
) -> Contents | None:
    """Undo `pack`, for the saved store. The state of another kind of sampler is left as None."""
    if (arrays := layout["arrays"]) is None:
        return None
    if not has_sampler(layout, allocator.parts):
        allocator = dataclasses.replace(allocator, parts=Parts())
        shards = (shard for shard in shards if not any(n.startswith("sampler") for n in shard))
    extras = tuple((name, tuple(shape), dtype) for name, shape, dtype in arrays["extras"])
    n_envs = manifests.count(arrays["envs"], "count of environments")
    contents = from_shards(allocator.allocate(extras, n_envs, arrays["frames"]), shards)
    _require_consistent(contents, allocator.store.capacity, arrays["frames"])
    return contents


def _require_consistent(contents: Contents, capacity: int, declared: FrameSizes) -> None:
    if not (0 <= int(contents.size) <= capacity and 0 <= int(contents.position) < capacity):
        raise ValueError("its replay holds more rows than it has room for")
    columns = contents.frames, contents.rows.observation, contents.rows.next_observation
    for frames, *pointers, sizes in zip(*columns, declared, strict=True):
        if frames and not (_sizes_of(frames) == sizes and _point_within(frames, pointers)):
            raise ValueError("its replay's frames do not fit its rows")


def _point_within(frames: Frames, pointers: Sequence[Any]) -> bool:
    """Whether the counts agree, and these pointers and its own are to places that were reached."""
    reached, live = int(frames.reached), np.asarray(frames.spent) - np.asarray(frames.marks)
    places = [(each, max(reached, 1)) for each in (*pointers, frames.homes, frames.latest)]
    places += [(frames.vacant, reached + len(frames.vacant)), (live, reached + 1)]
    places += [(frames.position, len(frames.marks))]
    return all(np.asarray(each).view(np.uint32).max() < end for each, end in places)


class Header(NamedTuple):
    """What a replay's own file holds beside its contents."""

    store: Store
    parts: Parts
    n_steps: int
    gamma: float
    seed: int
    samples: int
    """How many batches have been drawn."""


def save(path: Target, header: Header, contents: Contents | None) -> None:
    """Write a replay to a file of its own, a piece at a time."""
    tables: Arrays = {}
    bounds: Arrays = {}
    store, parts, n_steps, gamma, seed, samples = header
    checked("A saved replay's n_steps", n_steps, checks.count(1, _MOST_STEPS))
    layout, shards = pack(store, parts, contents)
    manifest = {
        "kind": "replay",
        "spaces": [stored_spaces.describe(each.space, bounds) for each in store.spaces],
        "learner": to_plain({"replay": parts, "n_steps": n_steps, "gamma": gamma}, tables),
        "seed": seed,
        "samples": samples,
        "replay": layout,
    }
    write(path, Checkpoint(manifest, {"spaces": bounds, "schedules": tables}, shards))


def saved_header(saved: Checkpoint, layout: Mapping[str, Any], replay: Any) -> Header:
    """Of a replay's own file, or of an agent's. `replay` replaces the saved parts unless None."""
    settings = from_plain(saved.manifest["learner"], saved.parts["schedules"])
    parts = checked("replay", replay or settings["replay"], Parts.coerce)
    for part in parts.values().values():
        if isinstance(part, Missing):
            raise SettingError(f"Files hold no code. Pass replay={part.name}(...) again.")
    refuse_misplaced(parts)
    store = saved_store(layout, saved_spaces(saved))
    if (any(store.framings) and not parts.in_order) or (store.planes > 1 and parts.in_order):
        raise SettingError("To change the keeper, load the replay and extend another.")
    return Header(
        store,
        parts,
        manifests.count(settings["n_steps"], "n_steps", 1, _MOST_STEPS),
        checked("gamma", settings["gamma"], checks.number(0, 1)),
        checked("seed", saved.manifest["seed"], checks.count(0)),
        manifests.count(saved.manifest.get("samples", 0), "count of samples"),
    )


def load_rows(path: Target) -> tuple[Store, Contents | None]:
    """Only the rows, which need none of the saved parts' code."""
    with opened(path) as saved, interpreting(path):
        layout = saved_layout(saved, path)
        store = saved_store(layout, saved_spaces(saved))
        return store, unpack(layout, saved.shards, Allocator(store, Parts(), 0, default_device()))
