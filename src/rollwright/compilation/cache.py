"""Compiled programs, kept between processes. It only saves time, so no fault in it is an error."""

import contextlib
import functools
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

_SUFFIX = ".program"
_MOST_BYTES = 2**30


class Cache:
    """A file for each entry, which starts with a checksum.

    JAX's own store never repairs an entry that a kill or a full disk has cut short, and with some
    compressors it would run a damaged one. Here such an entry is a miss, and is written again.
    """

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self._path, self._most_bytes = folder, most_bytes  # JAX looks for `_path`
        self._is_trimmed = False

    def get(self, key: str) -> bytes | None:
        """The entry, if it is there and whole."""
        try:
            stored = self._file(key).read_bytes()
        except OSError:
            return None
        if stored[:4] != _checksum(key, stored[4:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._file(key))  # what is in use is trimmed last
        return stored[4:]

    def put(self, key: str, value: bytes) -> None:
        """Keep an entry, if the folder takes it."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._trim()
            self._file(key).write_bytes(_checksum(key, value) + value)
        except OSError:
            with contextlib.suppress(OSError):
                self._file(key).unlink()

    def _file(self, key: str) -> Path:
        return self._path / f"{key}{_SUFFIX}"

    def _trim(self) -> None:
        """Once in a process, drop the entries that were used longest ago, down to the limit."""
        if self._is_trimmed:
            return
        self._is_trimmed, room = True, self._most_bytes
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            entries = [(file.stat(), file) for file in self._path.glob(f"*{_SUFFIX}")]
            for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    file.unlink()


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)


@functools.cache
def enabled_cache() -> Cache | None:
    """The user's cache, which JAX then uses too, unless it has been given one already."""
    chosen = os.environ.get("ROLLWRIGHT_CACHE")
    if chosen == "off" or jax.config.values["jax_compilation_cache_dir"]:
        return None
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("rollwright")
    cache = Cache(folder)
    # JAX has no public way to take a store. Should this function go, it will use its own there.
    if (usual := getattr(compilation_cache, "get_file_cache", None)) is not None:

        def get_file_cache(path: str) -> Any:
            return (cache, path) if path == str(folder) else usual(path)

        compilation_cache.get_file_cache = get_file_cache
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    compilation_cache.reset_cache()  # JAX decides at its first compilation, which may be past
    return cache
