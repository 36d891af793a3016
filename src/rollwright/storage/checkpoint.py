"""One zip: a JSON manifest with a format version, and safetensors. Reading runs no code."""

import contextlib
import functools
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rollwright.errors import RollwrightError, StorageError
from rollwright.storage import manifests, migrations, zips
from rollwright.storage.atomic import PathLike, replacing

SB3 = "sb3"
"""The `kind` of Stable-Baselines3's zip."""
_MANIFEST, _ARRAYS = "manifest.json", ".safetensors"
_INNER_SHARD = "shard-"  # a file has one stream, so those of an inner checkpoint become parts
_DTYPES = {  # by their names in safetensors, whose own reader knows only NumPy's
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8", "BOOL": "?"},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}

Arrays = dict[str, NDArray[Any]]
Target = PathLike | BinaryIO


class Checkpoint(NamedTuple):
    """A manifest, groups of named arrays, and a stream of pieces of larger ones."""

    manifest: dict[str, Any]
    parts: dict[str, Arrays]
    shards: Iterable[Arrays] = ()

    def include(self, name: str, inner: "Checkpoint") -> None:
        """Hold another checkpoint, such as an adversary's, in place of any of that name."""
        self.manifest.setdefault("inner", {})[name] = inner.manifest
        for part in [part for part in self.parts if part.startswith(f"{name}/")]:
            del self.parts[part]
        shards = {f"{_INNER_SHARD}{index}": shard for index, shard in enumerate(inner.shards)}
        self.parts.update({f"{name}/{k}": arrays for k, arrays in (inner.parts | shards).items()})

    def inner(self, name: str) -> "Checkpoint":
        """Undo `include`."""
        prefix = f"{name}/"
        parts = {k.removeprefix(prefix): v for k, v in self.parts.items() if k.startswith(prefix)}
        shards = [parts.pop(part) for part in list(parts) if part.startswith(_INNER_SHARD)]
        return Checkpoint(self.manifest["inner"][name], parts, map(dict, shards))


Importer = Callable[[zipfile.ZipFile, Target], Checkpoint]


def write(target: Target, checkpoint: Checkpoint) -> None:
    """Write it. As in SB3, a path without a suffix gets `.zip`."""
    header: dict[str, Any] = {
        "format": "rollwright",
        "version": migrations.current_version(),
        "written_by": _release(),
        "parts": list(checkpoint.parts),
        "shards": 0,
    }
    contents = {name: value for name, value in checkpoint.manifest.items() if name not in header}
    manifest = manifests.plain(header | contents)  # refuses what it must before a file is made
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
            archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, indent=1))


@functools.cache
def _release() -> str:
    return metadata.version("rollwright")


def _write_arrays(archive: zipfile.ZipFile, member: str, arrays: Arrays) -> None:
    """Without a date, so that equal checkpoints are equal files."""
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name, array in packed.items():
        if array.dtype.newbyteorder("=") not in _DTYPES.values():
            raise StorageError(f"The array {name!r} holds {array.dtype}, which cannot be saved.")
    archive.writestr(zipfile.ZipInfo(member + _ARRAYS), safetensors.numpy.save(packed))


def _read_arrays(archive: zipfile.ZipFile, member: str) -> Arrays:
    tensors = safetensors.deserialize(zips.read(archive, member + _ARRAYS))  # type: ignore[no-untyped-call, unused-ignore]
    return {
        name: np.frombuffer(held["data"], _DTYPES[held["dtype"]]).reshape(held["shape"])
        for name, held in tensors
    }


def read(source: Target) -> Checkpoint:
    """Read all but the shards."""
    with opened(source) as checkpoint:
        return checkpoint._replace(shards=())


@contextlib.contextmanager
def opened(source: Target, importer: Importer | None = None) -> Iterator[Checkpoint]:
    """Read it, in the current format whatever its own. Shards are read as they are asked for.

    SB3's zip is read by the `importer`. Without one, it gives nothing but its kind, `SB3`.
    """
    with contextlib.ExitStack() as stack:
        with interpreting(source):
            source = _found(source) if isinstance(source, str | os.PathLike) else source
        with interpreting(source):
            archive = stack.enter_context(zipfile.ZipFile(source))
            checkpoint = _contents(archive, source, importer)
        yield checkpoint


def _found(name: PathLike) -> Path:
    """The file that `write` would make for this name, before any other."""
    paths = Path(name), Path(f"{name}.zip")
    for path in paths if paths[0].suffix else reversed(paths):
        if path.is_file():
            return path
    raise StorageError(f"There is no checkpoint at {name}.")


def _contents(archive: zipfile.ZipFile, source: Target, importer: Importer | None) -> Checkpoint:
    zips.require_valid(archive)
    if {"data", "policy.pth"} <= set(archive.namelist()):
        unread = Checkpoint({"kind": SB3, "algorithm": "Stable-Baselines3", "replay": None}, {})
        return unread if importer is None else importer(archive, source)
    manifest = _read_manifest(archive, source)
    count = manifests.count(manifest["shards"], "count of shards", most=len(archive.filelist))
    parts, shards = list(dict.fromkeys(manifest["parts"])), [f"shards/{i}" for i in range(count)]
    listed = {name + _ARRAYS for name in parts + shards}
    for name in archive.namelist():  # a file manager may have added members of its own
        if name.endswith(_ARRAYS) and name not in listed and not name.startswith("__MACOSX/"):
            raise ValueError(f"its manifest does not list {name}")

    arrays = functools.partial(_read_arrays, archive)
    saved = Checkpoint(manifest, {part: arrays(part) for part in parts}, map(arrays, shards))
    return migrations.upgraded(saved, manifest["version"])


def _read_manifest(archive: zipfile.ZipFile, source: Target) -> dict[str, Any]:
    if _MANIFEST not in archive.namelist():
        raise StorageError(f"{source} is a zip, but not a rollwright checkpoint.")
    manifest = manifests.typed(manifests.parse(zips.read(archive, _MANIFEST)), dict, "manifest")
    if manifest["format"] != "rollwright":
        raise ValueError("its manifest is of another format")
    if manifests.count(manifest["version"], "version", 1) > migrations.current_version():
        raise StorageError(
            f"{source} has format version {manifest['version']}, newer than this "
            f"rollwright's {migrations.current_version()}. Upgrade rollwright to open it."
        )
    if manifests.typed(manifest["kind"], str, "kind") == SB3:
        raise ValueError("it has a manifest, but claims to be SB3's")
    return manifest


@contextlib.contextmanager
def interpreting(source: object) -> Iterator[None]:
    """Report whatever goes wrong with a checkpoint's contents as damage to it."""
    try:
        yield
    except RollwrightError:
        raise
    except PermissionError as error:
        raise StorageError(f"Cannot read {source}: {error.strerror}.") from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or repr(error)
        raise StorageError(f"{source} is damaged or not a checkpoint: {cause:.300}.") from error
