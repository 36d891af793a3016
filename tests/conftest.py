import functools
import gc
import os
import tempfile
from importlib import metadata

import hypothesis
import jax
import pytest

from rollwright.compilation.interpreter import on_roomy_stack

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# Most of the suite's time is compilation, so ask XLA for less polish.
_QUICK = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if metadata.version("jax").startswith("0.10."):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"  # later versions abort on this flag
os.environ.setdefault("XLA_FLAGS", _QUICK)
# XLA spends a fifth of that time in malloc. This reaches the workers and the processes they start.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=4096")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle BLAS and PyTorch threads spin
jax.config.update("jax_traceback_in_locations_limit", 0)  # only XLA's own dumps show them
gc.set_threshold(50_000, 20, 20)  # tracing makes many objects, and few of them are garbage
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Share compiled programs among the workers, but keep out of the user's own files."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("ROLLWRIGHT_CACHE", f"{folder.name}/programs")
    os.environ["ROLLWRIGHT_TRUST"] = f"{folder.name}/trusted.txt"
    _take_a_core(os.environ.get("PYTEST_XDIST_WORKER"))


def _take_a_core(worker):
    """Small programs waste time in handing work between threads."""
    if worker is not None and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        count = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count])


def pytest_collection_modifyitems(items):
    """Keep the optimised tests together: each change of kind drops every traced program."""
    items.sort(key=_is_rough)
    for item in items:
        item.setup = functools.partial(on_roomy_stack, item.setup)
        item.runtest = functools.partial(on_roomy_stack, item.runtest)
    gc.freeze()  # what was imported stays


def pytest_sessionfinish():
    """Pytest collects garbage several times before it exits, through all of JAX's caches."""
    gc.collect()
    gc.freeze()


def _is_rough(item):
    return item.get_closest_marker("optimised") is None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unoptimised code compiles three times as fast, and runs half as fast. Few tests lose."""
    is_rough = _is_rough(item)
    if jax.config.values["jax_disable_most_optimizations"] != is_rough:
        jax.config.update("jax_disable_most_optimizations", is_rough)
        jax.clear_caches()  # the two kinds may round differently
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_rough)  # for the processes that it starts


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
