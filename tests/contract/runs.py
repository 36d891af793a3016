"""The few runs that cover the "yes" cells of docs/combinations.md.

As a script, this checks those that need two devices.
"""

import dataclasses
import functools

import jax
import numpy as np

from tests.contract import features, page, subjects
from tests.contract.features import FEATURES
from tests.contract.subjects import Subject
from tests.instruments import Rows

_KINDS_OF_ACTIONS = {
    "discrete": features.DISCRETE,
    "box": features.BOX,
    "mixed": features.MIXED,
}
_APART = (features.SEEDS, "ONNX export")
"""Rows that compile a program of their own, so each column checks them once."""
_PREFERRED = {
    features.COMPILED: ("discrete", "box"),
    features.HOST: ("mixed", "box", "discrete"),
    features.SHARED: ("box", "discrete"),
    features.SEQUENCES: ("discrete", "box"),
}


@dataclasses.dataclass(frozen=True)
class Run:
    """A subject with some rows of the page."""

    subject: Subject
    kind: str
    actions: str
    rows: tuple[str, ...]

    def __str__(self):
        return "-".join(filter(None, (self.subject.name, self.subject.learner, self.kind)))

    @property
    def form(self):
        forms = [FEATURES[row].form for row in self.rows]
        return functools.reduce(dict.__or__, forms, {"actions": self.actions})

    @property
    def settings(self):
        merged = {"env_kwargs": self.form}
        for row in self.rows:
            for name, value in FEATURES[row].settings(self.subject).items():
                if name == "replay":
                    value = [*merged.get(name, []), *value]  # noqa: PLW2901
                merged[name] = merged.get(name, {}) | value if name == "policy_kwargs" else value
        return merged

    def make(self, **changes):
        return self.subject.make(**self.settings | changes)

    def check(self):
        trial = Trial(self)
        assert trial.model.num_timesteps == subjects.STEPS
        assert trial.moved("networks")
        for row in self.rows:
            FEATURES[row].check(trial)


def has(subject, row):
    """Whether the page promises this row for this subject."""
    cell = page.CELLS[subject.name, row]
    if subject.learner is None:
        return cell == "yes"
    return cell in ("yes", subject.learner.lower()) and page.CELLS[subject.learner, row] == "yes"


def run_of(subject, kind):
    """With every row that is promised, and that fits."""
    actions = next(each for each in _PREFERRED[kind] if has(subject, _KINDS_OF_ACTIONS[each]))
    if kind == features.COMPILED and subject.trains_as == "SAC":
        actions = "box"  # its run with sequences has the discrete ones
    rows = [
        row
        for row, feature in FEATURES.items()
        if has(subject, row) and kind in feature.runs and actions in (feature.actions or [actions])
    ]
    if kind == features.COMPILED and subject.has_replay and features.RECURRENT in rows:
        rows.remove(features.RECURRENT)
    return Run(subject, kind, actions, tuple(rows))


def covering():
    """Runs that leave out no promised cell, where one that adds nothing is left out itself."""
    runs, covered = [], set()
    for name in subjects.NAMES:
        cells = {cell for (column, _), cell in page.CELLS.items() if column == name}
        others = sorted(each for each in subjects.AGENTS if each.lower() in cells)
        for subject in (Subject(name, learner) for learner in (None, *others)):
            for run in (run_of(subject, kind) for kind in features.RUNS):
                backed = {(name, row) for row in run.rows}
                rows = (row for row in run.rows if not (row in _APART and (name, row) in covered))
                runs += [dataclasses.replace(run, rows=tuple(rows))] * bool(backed - covered)
                covered |= backed
    return runs


class Trial:
    """A run once it has trained: its `model`, its `log`, and its `steps` and `actions` as rows."""

    def __init__(self, run, **changes):
        self.run, self.model, self.log = run, run.make(**changes), Rows()
        self._start, steps = self.model.get_parameters(), subjects.Steps()
        self.model.learn(subjects.STEPS, steps, sinks=[self.log], log_every=subjects.ROLLOUT)
        self.steps, actions = jax.tree.map(lambda *rows: np.concatenate(rows), *steps.seen)
        self.actions = run.subject.of_one(actions)

    @property
    def has_spy(self):
        """Whether its log says what the learner was shown. ARS has no loss to spy from."""
        return self.run.subject.name != "ARS"

    def again(self, **numbers):
        """The same with other numbers, which compiles nothing."""
        return Trial(self.run, **numbers)

    def moved(self, part):
        """The parameters with this in their names that training has changed."""
        return {
            name: array
            for name, array in self.model.get_parameters().items()
            if part in name and not np.allclose(array, self._start[name], 0, 1e-6)
        }

    def logged(self, key):
        values = self.log.column(f"train/{key}")
        assert values, f"train/{key} was never logged"
        return values


if __name__ == "__main__":
    for each in (run for run in covering() if features.DEVICES in run.rows):
        each.check()
        print(each, flush=True)
