"""Zip files and NumPy's `.npz`, whose claims are checked before anything is unpacked."""

import collections
import math
import zipfile
from pathlib import Path

import numpy as np

from rollwright.errors import StorageError
from rollwright.memory import require_memory

_MOST_INFLATION = 1032  # the most bytes that deflate can pack into one
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # Python cannot bound the others' output


def require_valid(archive: zipfile.ZipFile) -> None:
    """Refuse members that are repeated, that overlap, or that claim more than they can hold."""
    entries = archive.infolist()
    for name, count in collections.Counter(archive.namelist()).items():
        if count > 1:
            raise ValueError(f"it holds {name} twice")
    for entry in entries:
        if entry.compress_type not in _METHODS:
            raise ValueError(f"{entry.filename} is compressed with something other than deflate")
        if entry.file_size > _MOST_INFLATION * entry.compress_size:
            raise ValueError(f"{entry.filename} claims to hold {entry.file_size:,} bytes")
    if sum(entry.compress_size for entry in entries) > archive.start_dir:
        raise ValueError("its members overlap")


def read(archive: zipfile.ZipFile, name: str) -> bytes:
    """One member, whose checksum must agree."""
    if name not in archive.NameToInfo:
        raise KeyError(name)
    size = archive.getinfo(name).file_size
    require_memory(size, name, error=ValueError)
    with archive.open(name) as file:
        return file.read(size + 1)  # a bare read() would unpack more than was declared


_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Every array, by name."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            require_valid(archive)
            require_memory(sum(entry.file_size for entry in entries), "it", error=ValueError)
            return {each.filename.removesuffix(".npy"): _array(archive, each) for each in entries}
    except Exception as error:
        raise StorageError(f"{path} is not a usable .npz file: {error!s:.300}.") from error


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    name = entry.filename.removesuffix(".npy")
    with archive.open(entry) as file:
        shape, _, dtype = _HEADERS[min(np.lib.format.read_magic(file)[0], 2)](file)
    if dtype.hasobject:
        raise ValueError(f"{name} is ragged or holds Python objects, which would need pickle")
    rows = math.prod(filter(None, shape))  # an empty array could claim any number of them
    if math.prod(shape) * dtype.itemsize > entry.file_size or rows > max(entry.file_size, 2**24):
        raise ValueError(f"{name} is shorter than its shape, {shape}")
    with archive.open(entry) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
