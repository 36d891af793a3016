"""Text files that people and other programs write."""

import codecs
from pathlib import Path

from rollwright.errors import StorageError

LARGEST_TABLE = 2**30
"""The most bytes in a track, a recording or a log."""


def read(path: Path, limit: int, *, errors: str = "strict") -> str:
    """A file of at most `limit` bytes, in UTF-8, or in UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:  # a pipe has no size to ask for
            data = b"" if (is_large := path.stat().st_size > limit) else file.read(limit + 1)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StorageError(f"Cannot read {str(path)!r}: {error}.") from None
    if is_large or len(data) > limit:
        raise StorageError(f"{path} is larger than the limit of {limit:,} bytes.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise StorageError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as such."
        ) from None
