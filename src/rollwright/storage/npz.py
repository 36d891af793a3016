"""NumPy's `.npz` files, read without pickle and without trusting their headers."""

import math
import zipfile
from pathlib import Path

import numpy as np
import psutil

from rollwright.errors import StorageError
from rollwright.storage.checkpoint import Arrays

_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def read(path: Path) -> Arrays:
    """Every array, by name."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            if (size := sum(entry.file_size for entry in entries)) > psutil.virtual_memory().total:
                raise ValueError(f"it claims to hold {size / 1e9:,.0f} GB")
            return {each.filename.removesuffix(".npy"): _array(archive, each) for each in entries}
    except Exception as error:
        raise StorageError(f"{path} is not a usable .npz file: {error}.") from error


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    name = entry.filename.removesuffix(".npy")
    with archive.open(entry) as file:
        shape, _, dtype = _HEADERS[min(np.lib.format.read_magic(file)[0], 2)](file)
    if dtype.hasobject:
        raise ValueError(f"{name} is ragged or holds Python objects, which would need pickle")
    if math.prod(shape) * dtype.itemsize > entry.file_size:
        raise ValueError(f"{name} is shorter than its shape, {shape}")
    with archive.open(entry) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
