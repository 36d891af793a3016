"""Every cell of docs/combinations.md is true."""

import re

import pytest

import rollwright as rw
from rollwright import registry
from rollwright.agents.algorithms import agent_class
from tests.contract import features, page, runs, subjects
from tests.contract.features import FEATURES
from tests.contract.runs import Run
from tests.contract.subjects import Subject
from tests.instruments import run_module

RUNS = runs.covering()
ON_DEVICES = [run for run in RUNS if features.DEVICES in run.rows]
IN_THE_CONTRACT = [runs.run_of(Subject(name), features.COMPILED) for name in subjects.NAMES]
"""test_contract.py checks these, while it has their programs."""
UNFIT = {
    features.DISCRETE: ["discrete"],
    features.BOX: ["box"],
    features.UNBOUNDED: ["unbounded"],
    features.MIXED: ["multi-discrete", "multi-binary", "mixed"],
    "action masks": ["discrete"],
}


def test_the_page_has_every_agent_and_every_yes_is_in_a_run():
    assert set(page.CELLS) == {(name, row) for name in subjects.NAMES for row in FEATURES}
    assert {*subjects.AGENTS, *subjects.REGIMES} == {
        agent_class(name).__name__ for name in registry.names()
    }
    promised = {place for place, cell in page.CELLS.items() if page.reason(cell) is None}
    assert {(run.subject.name, row) for run in RUNS for row in run.rows} == promised


@pytest.mark.filterwarnings("ignore:Returns pile up")
@pytest.mark.parametrize(
    "run", [run for run in RUNS if run not in ON_DEVICES + IN_THE_CONTRACT], ids=str
)
def test_a_yes_trains_with_its_feature_in_effect(run):
    run.check()


def test_so_does_a_yes_on_two_devices():
    printed = run_module("tests.contract.runs", JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert printed.split() == [*map(str, ON_DEVICES)]


def construct(subject, actions, *rows):
    unread = {"demonstrations": "unread.npz"} if subject.name in subjects.OFFLINE else {}
    return Run(subject, "", actions, rows).make(**unread)


@pytest.mark.parametrize("name", subjects.NAMES)
def test_a_no_is_refused_at_construction_with_its_reason(name):
    subject = Subject(name)
    usual = "box" if runs.has(subject, features.BOX) else "discrete"
    for row in (row for row in FEATURES if not runs.has(subject, row)):
        reason = page.reason(page.CELLS[name, row]) or page.reason(
            page.CELLS[subject.trains_as, row]
        )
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
