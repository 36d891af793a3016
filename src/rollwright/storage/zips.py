"""Zip files whose claims are checked before anything is unpacked."""

import collections
import zipfile

import psutil

_MOST_INFLATION = 1032  # the most bytes that deflate can pack into one
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # Python cannot bound the others' output


def require_memory(size: int, what: str) -> None:
    """Refuse something that claims more bytes than are available."""
    if size > psutil.virtual_memory().available:
        raise ValueError(f"{what} claims to hold {size:,} bytes, more than the free memory")


def require_sound(archive: zipfile.ZipFile) -> None:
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
    require_memory(size, name)
    with archive.open(name) as file:
        return file.read(size + 1)  # a bare read() would unpack more than was declared
