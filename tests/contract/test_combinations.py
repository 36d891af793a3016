"""Every cell of docs/combinations.md is true.

Runs that compile a program besides test_contract.py's need ALL_COMBINATIONS=1.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollwright as rw
from rollwright.experiments.config import Config
from rollwright.regimes.catalog import MODELS
from tests.contract import features, page, runs, subjects, world
from tests.contract.features import FEATURES
from tests.contract.runs import Run
from tests.contract.subjects import Subject

RUNS = runs.covering()
ON_DEVICES = [run for run in RUNS if features.DEVICES in run.rows]
costly = pytest.mark.skipif(
    not os.environ.get("ALL_COMBINATIONS"), reason="compiles a program; set ALL_COMBINATIONS=1"
)
UNFIT = {
    features.DISCRETE: ["discrete"],
    features.BOX: ["box"],
    features.UNBOUNDED: ["unbounded"],
    features.MIXED: ["multi-discrete", "multi-binary", "mixed"],
    "action masks": ["discrete"],
}


def test_the_page_has_every_agent_and_every_yes_is_in_a_run():
    assert set(page.CELLS) == {(name, row) for name in subjects.NAMES for row in FEATURES}
    assert {*subjects.AGENTS, *subjects.REGIMES} == {kind.__name__ for kind in MODELS.values()}
    promised = {place for place, cell in page.CELLS.items() if page.reason(cell) is None}
    assert {(run.subject.name, row) for run in RUNS for row in run.rows} == promised


def marked(run):
    is_shared = run.kind == features.COMPILED and run.subject.learner is None
    return pytest.param(run, marks=() if is_shared else costly, id=str(run))


@pytest.mark.filterwarnings("ignore:Returns pile up")
@pytest.mark.parametrize("run", [marked(run) for run in RUNS if run not in ON_DEVICES])
def test_a_yes_trains_with_its_feature_in_effect(run):
    run.check()


@costly
def test_so_does_a_yes_on_two_devices():
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(search_path)}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.contract.runs"],
        env={**os.environ, **environment, "JAX_PLATFORMS": "cpu"},
        text=True,
    )
    assert printed.split() == [*map(str, ON_DEVICES)]


def construct(subject, actions, *rows):
    if rows == (features.SEEDS,):
        return Config.resolve(subject.name, world.ID, {}, preset="none")
    unread = {"demonstrations": "unread.npz"} if subject.name == "AWAC" else {}
    return Run(subject, "", actions, rows).make(**unread)


@pytest.mark.parametrize("name", subjects.NAMES)
def test_a_no_is_refused_at_construction_with_its_reason(name):
    subject = Subject(name)
    usual = "box" if runs.has(subject, features.BOX) else "discrete"
    for row in (row for row in FEATURES if not runs.has(subject, row)):
        reason = page.reason(page.CELLS[name, row]) or "takes no"  # it needs another learner
        for actions in UNFIT.get(row, [usual]):
            with pytest.raises(rw.RollwrightError, match=re.escape(reason)):
                construct(subject, actions, row)


@pytest.mark.parametrize(("first", "second", "reason"), page.PAIRS)
def test_a_pair_that_does_not_combine_is_refused_wherever_each_is_a_yes(first, second, reason):
    takers = [Subject(name) for name in subjects.NAMES]
    takers = [each for each in takers if runs.has(each, first) and runs.has(each, second)]
    assert takers
    for subject in takers:
        usual = "box" if runs.has(subject, features.BOX) else "discrete"
        with pytest.raises(rw.RollwrightError, match=re.escape(reason)):
            construct(subject, UNFIT.get(second, [usual])[-1], first, second)
