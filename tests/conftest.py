import os
import tempfile
from importlib import metadata

import hypothesis
import jax
import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# Most of the suite's time is compilation, so ask XLA for less polish.
_QUICK = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if metadata.version("jax").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", f"{_QUICK} --xla_cpu_use_fusion_emitters=false")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Share compiled programs among the workers, but keep out of the user's cache."""
    if "ROLLWRIGHT_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["ROLLWRIGHT_CACHE"] = folder.name
    _take_a_core(os.environ.get("PYTEST_XDIST_WORKER"))


def _take_a_core(worker):
    """Small programs waste time in handing work between threads."""
    if worker is not None and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        count = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unoptimised code compiles in half the time. Tests that train for long ask for the rest."""
    is_rough = item.get_closest_marker("optimised") is None
    if jax.config.values["jax_disable_most_optimizations"] != is_rough:
        jax.config.update("jax_disable_most_optimizations", is_rough)
        jax.clear_caches()  # the two kinds may round differently
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_rough)  # for the processes that it starts


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
