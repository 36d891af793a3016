"""The C++ under the compiler's sanitizers, which see faults that leave the results right."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rollwright.kernels import build, library

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")


def run(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def runtime(name):
    return run(*build.compiler(), f"-print-file-name={name}").strip()


def test_the_kernels_keep_within_their_memory_and_the_language(tmp_path):
    """Run this folder's other tests on a build with AddressSanitizer and its sibling for UB."""
    sanitized, target = (
        tmp_path / "sanitized.so",
        library.TARGETS[library.load().rw_widest_target()],
    )
    flags = ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build.compile_library(sanitized, target, *flags, "-DRW_SANITIZED")
    report = run(
        *(sys.executable, "-m", "pytest", HERE, f"--ignore={__file__}", "--exitfirst", "--quiet"),
        "--capture=sys",  # or a sanitizer's report would be lost with the process
        ROLLWRIGHT_KERNELS=str(sanitized),
        ROLLWRIGHT_THREADS="3",
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",  # Python frees little at its exit
    )
    assert " passed" in report
    assert " skipped" not in report


def test_the_thread_pool_has_no_data_race(tmp_path):
    program, sources = tmp_path / "threads", [HERE / "threads.cpp", build.SOURCES / "threads.cpp"]
    build.compile_to(program, sources, "-O1", "-g1", "-fsanitize=thread", f"-I{build.SOURCES}")
    wrong, helped, caught = map(int, run(program).split())
    assert (wrong, caught) == (0, 30)
    assert helped > 0
