"""Compiles `csrc/` into one library for each instruction set.

The packaging hook runs this file before rollwright is installed, so it imports none of rollwright.
As a script, it brings `lib/` up to date.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
LIBRARIES = Path(__file__).with_name("lib")
OLDEST_MACOS = "11.0"
FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra"),
)
TARGETS = {
    "baseline": (),  # SSE2 or NEON
    "avx2": ("-mavx2", "-mfma"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
}
_DIGEST = "sources.sha256"


class BuildError(Exception):
    """There is no compiler, or it failed."""


def is_strict() -> bool:
    """Whether a warning fails the build, and a failed build the install."""
    return os.environ.get("ROLLWRIGHT_STRICT_BUILD", "0") not in ("", "0")


def is_x86() -> bool:
    if sys.platform == "win32":  # there, `machine` names the processor even under emulation
        return sysconfig.get_platform() == "win-amd64"
    return platform.machine().lower() in ("x86_64", "amd64")


def compiler() -> list[str]:
    """`CXX`, or else the system's. MSVC lacks the vector extensions, so Windows takes Zig."""
    if chosen := os.environ.get("CXX"):
        return [chosen] if shutil.which(chosen) else shlex.split(chosen, posix=os.name == "posix")
    if sys.platform == "win32":
        processor = "x86_64" if is_x86() else "aarch64"  # without a target, Zig tunes for this one
        return [sys.executable, "-m", "ziglang", "c++", "-target", f"{processor}-windows-gnu"]
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("There is no C++ compiler. Install g++ or clang++, or name one in CXX.")


def compile_to(
    output: Path, sources: Iterable[Path], *flags: str, target: str = "baseline"
) -> None:
    """Compile a program, or a library if the name ends in `.so`. `flags` follow the usual ones."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's header, is not installed.")
    common = [*compiler(), *FLAGS, *flags]
    if sys.platform == "darwin":
        common.append(f"-mmacosx-version-min={OLDEST_MACOS}")
    compiling = [*TARGETS[target], "-isystem", str(Path(jaxlib.origin).with_name("include"))]
    if is_strict():
        compiling.append("-Werror")
    with tempfile.TemporaryDirectory() as scratch:
        objects = {source: Path(scratch, f"{index}.o") for index, source in enumerate(sources)}
        for source, compiled in objects.items():
            _run(*common, *compiling, "-c", source, "-o", compiled)
        # Given the target's flags here, Zig would spend minutes on a C++ runtime for each target.
        kind = ["-shared"] if output.suffix == ".so" else []
        _run(*common, *kind, *objects.values(), "-o", output)


def compile_library(output: Path, target: str, *flags: str) -> None:
    compile_to(output, sorted(SOURCES.glob("*.cpp")), *flags, target=target)


def build(folder: Path = LIBRARIES) -> None:
    """Fill `folder` with this processor family's libraries, or on failure leave none in it."""
    # Unlinking, unlike overwriting, does no harm to a process that has a library loaded.
    shutil.rmtree(folder, ignore_errors=True)
    targets, digest = list(TARGETS) if is_x86() else ["baseline"], _digest()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        outputs = [Path(scratch, f"{target}.so") for target in targets]
        list(pool.map(compile_library, outputs, targets))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _DIGEST).write_text(digest)
        for output in outputs:
            shutil.move(output, folder)


def is_stale(folder: Path = LIBRARIES) -> bool:
    """Whether the C++ has changed since it was built, as in an editable install after a pull."""
    return (folder / _DIGEST).exists() and (folder / _DIGEST).read_text() != _digest()


def _run(*command: str | Path) -> None:
    try:
        subprocess.run(list(map(str, command)), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"The native kernels could not be built: {error}") from error


def _digest() -> str:
    sources = sorted([Path(__file__), *SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


if __name__ == "__main__" and (is_stale() or not (LIBRARIES / _DIGEST).exists()):
    try:
        build()
    except BuildError as failure:
        sys.exit(str(failure))
