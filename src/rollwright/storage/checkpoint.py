"""One zip: a JSON manifest with a format version, and safetensors. Reading runs no code."""

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rollwright.errors import RollwrightError, StorageError
from rollwright.storage import sb3
from rollwright.storage.atomic import PathLike, replacing

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_MOST_INFLATION = 1000  # we write without compression, but a user may have zipped it again

Arrays = dict[str, NDArray[Any]]
Target = PathLike | BinaryIO


class Checkpoint(NamedTuple):
    """A manifest, groups of named arrays, and a stream of pieces of larger ones."""

    manifest: dict[str, Any]
    parts: dict[str, Arrays]
    shards: Iterable[Arrays] = ()


def write(target: Target, checkpoint: Checkpoint) -> None:
    """Write it. As in SB3, a path without a suffix gets `.zip`."""
    header = {"format": "rollwright", "version": FORMAT_VERSION, "parts": list(checkpoint.parts)}
    manifest = _to_json({**header, "shards": 0, **checkpoint.manifest})
    with contextlib.ExitStack() as stack:
        if isinstance(target, str | os.PathLike):
            path = Path(target)
            target = stack.enter_context(replacing(path if path.suffix else Path(f"{path}.zip")))
        with zipfile.ZipFile(target, "w") as archive:
            for part, arrays in checkpoint.parts.items():
                _write_arrays(archive, part, arrays)
            for shard in checkpoint.shards:
                _write_arrays(archive, f"shards/{manifest['shards']}", shard)
                manifest["shards"] += 1
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))


def _write_arrays(archive: zipfile.ZipFile, member: str, arrays: Arrays) -> None:
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    archive.writestr(f"{member}.safetensors", safetensors.numpy.save(packed))


def _read_arrays(archive: zipfile.ZipFile, member: str) -> Arrays:
    return safetensors.numpy.load(_member(archive, f"{member}.safetensors"))


def read(source: Target) -> Checkpoint:
    """Read all but the shards."""
    with opened(source) as checkpoint:
        return checkpoint._replace(shards=())


@contextlib.contextmanager
def opened(source: Target) -> Iterator[Checkpoint]:
    """Read it, checking every member's checksum. Shards are read as they are asked for.

    SB3's zip opens too, as a checkpoint of the kind `sb3.KIND`.
    """
    if isinstance(source, str | os.PathLike):
        found = [path for path in (Path(source), Path(f"{source}.zip")) if path.is_file()]
        if not found:
            raise StorageError(f"There is no checkpoint at {source}.")
        source = found[0]
    with contextlib.ExitStack() as stack:
        with interpreting(source):
            archive = stack.enter_context(zipfile.ZipFile(source))
            checkpoint = _contents(archive, source)
        yield checkpoint


def _contents(archive: zipfile.ZipFile, source: Target) -> Checkpoint:
    if sb3.is_sb3(members := archive.namelist()):
        return Checkpoint(*sb3.read(members, lambda name: _member(archive, name), source))
    manifest = _read_manifest(archive, source)
    parts = {part: _read_arrays(archive, part) for part in manifest["parts"]}
    shards = (_read_arrays(archive, f"shards/{i}") for i in range(manifest["shards"]))
    return Checkpoint(manifest, parts, shards)


def _read_manifest(archive: zipfile.ZipFile, source: Target) -> dict[str, Any]:
    if _MANIFEST not in archive.namelist():
        raise StorageError(f"{source} is a zip, but not a rollwright checkpoint.")
    manifest = json.loads(_member(archive, _MANIFEST), object_hook=_from_json)
    if manifest["format"] != "rollwright" or manifest["version"] < 1:
        raise ValueError("its manifest is of another format")
    if manifest["version"] > FORMAT_VERSION:
        raise StorageError(
            f"{source} has format version {manifest['version']}, newer than this "
            f"rollwright's {FORMAT_VERSION}. Upgrade rollwright to open it."
        )
    return manifest


@contextlib.contextmanager
def interpreting(source: Target) -> Iterator[None]:
    """Report whatever goes wrong with a checkpoint's contents as damage to it."""
    try:
        yield
    except RollwrightError:
        raise
    except PermissionError as error:
        raise StorageError(f"Cannot read {source}: {error.strerror}.") from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise StorageError(f"{source} is damaged or not a checkpoint: {cause}.") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.file_size > _MOST_INFLATION * entry.compress_size + 2**20:
        raise ValueError(f"{name} claims to hold {entry.file_size:,} bytes")
    return archive.read(entry)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}  # JSON has no such numbers
    if isinstance(value, Mapping):
        return {name: _to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise StorageError(
        f"A {type(value).__name__} cannot be saved. The state of a callback or a sink must be "
        "numbers, strings, lists and dictionaries."
    )


def _from_json(value: dict[str, Any]) -> Any:
    return float(value["$float"]) if value.keys() == {"$float"} else value
