"""Text files that people and other programs write."""

from pathlib import Path

from rollwright.errors import StorageError

LARGEST_TABLE = 2**30
"""The most bytes in a track, a recording or a log."""
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp850"]  # the last takes any bytes


def read(path: Path, limit: int) -> str:
    """A file of at most `limit` bytes, in UTF-8, UTF-16 or Windows' Western code page."""
    try:
        with path.open("rb") as file:  # a pipe has no size to ask for
            data = b"" if (is_large := path.stat().st_size > limit) else file.read(limit + 1)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StorageError(f"Cannot read {str(path)!r}: {error}.") from None
    if is_large or len(data) > limit:
        raise StorageError(f"{path} is larger than the limit of {limit:,} bytes.")
    import charset_normalizer  # noqa: PLC0415 - slow to import, and most runs read no text

    # With no sample to judge, the first encoding that fits is taken. Judged by its letters, a file
    # of numbers with one word of UTF-8 often passes for Korean.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches[0])
