"""The first cases of each target. benchmarks/fuzz.py runs many more."""

import importlib
import time

import numpy as np
import pytest

import rollwright as rw
from tests.fuzzing import checkpoints, foreign, mutations, running, texts

_FEW = ["ppo", "dqn"]  # whose programs the fixtures' own tests compile


@pytest.mark.parametrize(
    ("target", "count", "fixtures"),
    [
        (checkpoints.checkpoint_bytes, 100, _FEW),
        (checkpoints.checkpoint_structure, 120, [*_FEW, "replay", "rarl", "selfplay", "chain"]),
        (checkpoints.checkpoint_resume, 30, _FEW),
        (checkpoints.trackers, 150, None),
        (checkpoints.extractor_graphs, 60, None),
        (foreign.sb3_zips, 50, None),
        (foreign.sb3_statistics, 20, None),
        (foreign.npz_datasets, 100, None),
        (foreign.minari_datasets, 30, None),
        (texts.configs, 40, None),
        (texts.zoo_files, 30, None),
        (texts.sweep_files, 30, None),
        (texts.tracks, 200, None),
        (texts.recordings, 100, None),
        (texts.logs, 15, None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_damaged_file_is_refused_or_read_rightly(target, count, fixtures, monkeypatch):
    monkeypatch.setattr(checkpoints, "NAMES", fixtures)
    tally = running.run(target, range(count))
    assert not tally.failures, "\n".join(f"Case {n}: {why}" for n, why in tally.failures.items())
    assert tally.outcomes["read"]  # or the damage is too heavy to show anything
    assert tally.outcomes["refused"] or target is texts.logs


def spin():
    while True:
        time.process_time()


def imports():
    importlib.import_module(mutations.TRIPWIRE)
    raise rw.RollwrightError


def asks_for_too_much():
    try:
        np.zeros(2**55, bool)
    except MemoryError as error:
        raise rw.RollwrightError from error


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ({}.popitem, "KeyError"),
        (spin, "Hang"),
        (imports, "was imported"),
        (asks_for_too_much, "a declared size"),
    ],
)
def test_the_fuzzer_notices(fault, report, monkeypatch):
    monkeypatch.setattr(running, "_MOST_SECONDS", 0.2 if fault is spin else 30)
    assert report in running.run(lambda _: fault(), [0]).failures[0]
