"""A folder for JAX's cache of compiled programs. It only saves time, so no fault in it is an error.

JAX compiles again when it cannot read an entry, but it warns each time, and never replaces one
that a kill or a full disk has cut short. Its own limit on the size needs a folder that can be
written. So the folder is tidied from here, when a process begins to use it and when that ends.
"""

import atexit
import contextlib
import functools
import importlib
import os
import platform
import re
import warnings
import zlib
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_JAXS_LEAST_SECONDS, _OUR_LEAST_SECONDS = 1.0, 0.02
_COMPLAINT = "Error (reading|writing) persistent compilation cache"

_MOST_BYTES = 2**30
_ENTRY = re.compile(r".+-[0-9a-f]{64}(-cache|\.program)")  # JAX's, and those of earlier releases
_ZSTD = b"\x28\xb5\x2f\xfd"


@functools.cache
def enable() -> None:
    """Have JAX keep its programs in `ROLLWRIGHT_CACHE`, unless the user has set up its cache."""
    chosen, settings = os.environ.get("ROLLWRIGHT_CACHE"), jax.config.values
    if chosen == "off" or settings[_FOLDER] is not None:
        return
    if not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(chosen).absolute() if chosen else _own_folder()
    tidy(folder)
    atexit.register(tidy, folder)
    if settings[_LEAST_SECONDS] == _JAXS_LEAST_SECONDS and _LEAST_SECONDS.upper() not in os.environ:
        jax.config.update(_LEAST_SECONDS, _OUR_LEAST_SECONDS)
    jax.config.update(_FOLDER, str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compilation, which may be past
    warnings.filterwarnings("ignore", _COMPLAINT)
    _give_way_to_the_user(str(folder), warnings.filters[0])


def _own_folder() -> Path:
    """One for each kind of processor, since machines may share a home folder."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        features = platform.processor()  # which may start a process
    kind = f"{platform.machine()}-{zlib.crc32(features.encode()):08x}"
    return platformdirs.user_cache_path("rollwright") / kind


def _give_way_to_the_user(folder: str, silence: object) -> None:
    """JAX reads its folder's name once, so it would ignore one that the user sets after ours."""
    is_ours = True

    def before_lookup(event: str, **details: object) -> None:
        nonlocal is_ours
        if is_ours and jax.config.values[_FOLDER] != folder:
            is_ours = False
            compilation_cache.reset_cache()
            warnings.filters = [each for each in warnings.filters if each is not silence]
            if jax.config.values[_LEAST_SECONDS] is _OUR_LEAST_SECONDS:
                jax.config.update(_LEAST_SECONDS, _JAXS_LEAST_SECONDS)

    jax.monitoring.register_event_listener(before_lookup)


def tidy(folder: Path, most_bytes: int = _MOST_BYTES) -> None:
    """Drop new entries that are damaged, and those beyond the limit that were used longest ago."""
    checked, checking = folder / ".checked", folder / ".checking"
    with contextlib.suppress(OSError):  # it is full or read-only, or another process is here too
        since = checked.stat().st_mtime if checked.exists() else 0
        with contextlib.suppress(OSError):  # trimming makes room
            checking.touch()
        entries = [(file.stat(), file) for file in folder.iterdir() if _ENTRY.fullmatch(file.name)]
        entries.sort(key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime))
        for status, file in entries:
            most_bytes -= status.st_size
            is_new = max(status.st_mtime, status.st_ctime) >= since and file.name.endswith("-cache")
            if most_bytes < 0 or (is_new and not _is_whole(file)):
                file.unlink()
        checking.replace(checked)


def _is_whole(file: Path) -> bool:
    """Also adds the checksum that JAX leaves out with Zstandard, so that damage is never run."""
    stored = file.read_bytes()
    try:
        if not stored.startswith(_ZSTD):
            zlib.decompress(stored)
            return True
        sealed = _with_checksum(stored)
    except ImportError:  # it is another installation's
        return True
    except Exception:  # noqa: BLE001 - each compressor has errors of its own
        return False
    if sealed != stored:
        file.write_bytes(sealed)
    return True


def _with_checksum(stored: bytes) -> bytes:
    with contextlib.suppress(ImportError):
        zstd = importlib.import_module("compression.zstd")  # from Python 3.14 on
        options = {zstd.CompressionParameter.checksum_flag: True}
        return zstd.compress(zstd.decompress(stored), options=options)
    zstandard = importlib.import_module("zstandard")
    return zstandard.ZstdCompressor(write_checksum=True).compress(zstandard.decompress(stored))
