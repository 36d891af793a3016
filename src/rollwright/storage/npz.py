"""NumPy's `.npz` files, read without pickle and without trusting their headers."""

import math
import zipfile
from pathlib import Path

import numpy as np

from rollwright.errors import StorageError
from rollwright.storage import zips
from rollwright.storage.checkpoint import Arrays

_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def read(path: Path) -> Arrays:
    """Every array, by name."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            zips.require_sound(archive)
            zips.require_memory(sum(entry.file_size for entry in entries), "it")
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
