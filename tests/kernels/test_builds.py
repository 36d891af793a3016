"""The other builds of the C++: for narrower instruction sets, and with sanitizers.

Those see faults that leave every result right. A process has one library, so each gets its own.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rollwright.kernels import build, library

HERE = Path(__file__).parent

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs its sanitizers")


def run(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def widest_target():
    return library.TARGETS[library.load().rw_widest_target()]


@pytest.fixture(scope="module")
def run_the_other_tests(tmp_path_factory):
    """JAX's programs are the same for every build, so only the first compiles them."""
    return functools.partial(
        run,
        *(sys.executable, "-m", "pytest", HERE, f"--ignore={__file__}", "--exitfirst", "--quiet"),
        "--capture=sys",  # or a sanitizer's report would be lost with the process
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path_factory.mktemp("programs")),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )


def assert_all_passed(report):
    assert re.search(r"^\d+ passed(?!.*skipped)", report, re.MULTILINE), report


@pytest.mark.parametrize("target", library.TARGETS[:-1])
def test_a_narrower_target_passes_the_same_tests(run_the_other_tests, target):
    if library.TARGETS.index(target) >= library.TARGETS.index(widest_target()):
        pytest.skip("it is not narrower than this processor's widest")
    assert_all_passed(run_the_other_tests(ROLLWRIGHT_KERNELS=target))


@on_linux
def test_no_kernel_strays_from_its_memory_or_has_undefined_behaviour(run_the_other_tests, tmp_path):
    flags = ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build.compile_library(tmp_path / "sanitized.so", widest_target(), *flags, "-DRW_SANITIZED")
    runtimes = (run(*build.compiler(), f"-print-file-name=lib{n}.so") for n in ("asan", "stdc++"))
    report = run_the_other_tests(
        ROLLWRIGHT_KERNELS=str(tmp_path / "sanitized.so"),
        ROLLWRIGHT_THREADS="3",
        LD_PRELOAD=" ".join(map(str.strip, runtimes)),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",  # Python frees little at its exit
    )
    assert_all_passed(report)


@on_linux
def test_the_thread_pool_has_no_data_race(tmp_path):
    program, sources = tmp_path / "threads", [HERE / "threads.cpp", build.SOURCES / "threads.cpp"]
    build.compile_to(program, sources, "-O1", "-g1", "-fsanitize=thread", f"-I{build.SOURCES}")
    wrong, helped, caught = map(int, run(program).split())
    assert (wrong, caught) == (0, 30)
    assert helped > 0
