"""Optuna studies, one for each variant. A trial is a run for each seed, and scores their mean.

Optuna's own class keeps a lock file, which a killed sweep would leave, and cannot go on after half
a line, which a kill or a full disk would leave.
"""

import collections
import contextlib
import dataclasses
import json
import math
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps.dispatcher import Outcome
from rollwright.experiments.sweeps.file import Search, optuna
from rollwright.experiments.sweeps.variants import Entry, Variant, logged_scores, seeded
from rollwright.logging.tables import as_csv
from rollwright.storage import yaml_files
from rollwright.storage.atomic import append, refresh, write_file, writing


class Journal:
    """For one process at a time: the sweep holds its folder's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            content = path.read_bytes() if path.exists() else b""
            *lines, torn = content.split(b"\n")
            if torn:
                os.truncate(path, len(content) - len(torn))
        try:
            self._events: list[dict[str, Any]] = [*map(json.loads, lines)]
        except ValueError as error:
            raise StorageError(f"{path} is damaged: {error}.") from None

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._events[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(event, separators=(",", ":")) + "\n" for event in logs]
        append(self._path, "".join(lines).encode())
        self._events += map(json.loads, lines)


class Study:
    """Its journal is in the variant's folder, and outlives the process."""

    def __init__(self, root: Path, variant: Variant, search: Search, seeds: Sequence[int]) -> None:
        self.variant, self.folder, self._search = variant, root / variant.name, search
        library = optuna()
        library.logging.set_verbosity(library.logging.ERROR)
        storage = library.storages.JournalStorage(Journal(self.folder / "study.log"))
        self._study = library.create_study(
            storage=storage,
            study_name=variant.name,
            direction="maximize",
            pruner=search.pruner[0](**search.pruner[1]),
            load_if_exists=True,
        )
        self._require_same(seeds)
        begun, (sampler, options) = self._study.trials, search.sampler
        # With the first seed again, a study that goes on would draw its first trials again.
        seed = None if (first := options.get("seed", 0)) is None else first + len(begun)
        self._study.sampler = sampler(**{**options, "seed": seed})
        study_id = storage.get_study_id_from_name(variant.name)
        self._broken = [
            library.Trial(self._study, storage.get_trial_id_from_study_id_trial_number(study_id, n))
            for n in (trial.number for trial in begun if not trial.state.is_finished())
        ]
        counted = sum(trial.state.name != "FAIL" for trial in begun)  # failures are made up for
        self.left = len(self._broken) + max(search.trials - counted, 0)
        if begun:
            self._write_results()  # the last sweep may have ended before it could

    def _require_same(self, seeds: Sequence[int]) -> None:
        search = self._search
        example = self.variant.config(search.example())
        example.require_code()
        terms = {
            "seeds": list(seeds),
            "space": {name: repr(each.distribution) for name, each in search.space.items()},
            "settings": example.to_yaml(),
        }
        if "terms" not in self._study.user_attrs:
            self._study.set_user_attr("terms", terms)
        first = self._study.user_attrs["terms"]
        settings = yaml_files.parse(first["settings"], str(self.folder))
        differs = {name: terms[name] != first[name] for name in ("seeds", "space")}
        differs["settings"] = example.difference(settings) is not None
        differs["code"] = self.best is not None and bool(example.changed_code(settings))
        if any(differs.values()):
            name = max(differs, key=differs.__getitem__)
            raise SettingError(
                f"The search in {self.folder} began with other {name}. Choose another --out."
            )
        self._study.set_user_attr("terms", terms)  # the code of failed trials may have been mended

    def ask(self) -> Any:
        """A trial that was broken off, or else a new one."""
        self.left -= 1
        space = {name: each.distribution for name, each in self._search.space.items()}
        while self._broken:
            if (trial := self._broken.pop(0)).params.keys() == space.keys():
                return trial
            self._study.tell(trial, state=optuna().trial.TrialState.FAIL)  # killed while drawn
        return self._study.ask(space)

    def settings(self, trial: Any) -> dict[str, Entry]:
        """What a trial drew."""
        return {name: self._search.space[name].at(drawn) for name, drawn in trial.params.items()}

    def tell(self, trial: Any, state: str, score: float | None = None) -> None:
        """End a trial, and bring `trials.csv` and `best.yaml` up to date."""
        self._study.tell(trial, score, optuna().trial.TrialState[state])
        self._write_results()

    def _write_results(self) -> None:
        names = list(self._search.space)
        rows = (
            [each.number, each.state.name.lower(), each.value, *map(each.params.get, names)]
            for each in self._study.get_trials(deepcopy=False)
        )
        refresh(self.folder / "trials.csv", as_csv([["trial", "state", "score", *names], *rows]))
        if (best := self.best) is not None:
            config = self.variant.config(self.settings(best))
            write_file(self.folder / "best.yaml", config.to_yaml().encode())

    @property
    def best(self) -> Any:
        """Optuna's record of the best trial, if any is complete."""
        with contextlib.suppress(ValueError):
            return self._study.best_trial
        return None


@dataclasses.dataclass
class _Trial:
    study: Study
    handle: Any
    config: Config
    runs: list[str]
    finals: list[float] = dataclasses.field(default_factory=list)
    scores: dict[int, dict[str, float]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    """By the number of the evaluation, and by run."""

    def number_at(self, step: int) -> int:
        """Which evaluation falls on this step."""
        run = self.config.run
        return step // (run.eval_every or math.ceil(run.steps / 10))

    def recall(self, run: str) -> None:
        """Take in the evaluations of a run that finished before this process began."""
        folder = RunFolder(self.study.folder / Path(run).relative_to(self.study.variant.name))
        for step, score in logged_scores(folder, self.config):
            self.scores[self.number_at(step)].setdefault(run, score)


class Searches:
    """The dispatcher's planner. Studies take turns."""

    def __init__(self, studies: Sequence[Study], seeds: Sequence[int]) -> None:
        self._studies, self._seeds = studies, seeds
        self._open: dict[str, _Trial] = {}

    @property
    def left(self) -> int:
        return sum(study.left for study in self._studies) * len(self._seeds)

    def propose(self) -> dict[str, Config]:
        study = max(self._studies, key=lambda study: study.left)
        handle = study.ask()
        name = f"{study.variant.name}/trial-{handle.number}"
        try:
            config = study.variant.config(study.settings(handle))
        except SettingError as error:
            warnings.warn(f"{name} drew settings that do not go together. {error}", stacklevel=1)
            study.tell(handle, "FAIL")
            return {}
        runs = seeded(name, config, self._seeds)
        self._open |= dict.fromkeys(runs, _Trial(study, handle, config, list(runs)))
        return runs

    def evaluated(self, run: str, step: int, score: float) -> Iterator[str]:
        trial = self._open.get(run)
        if trial is None or not 0 < step < trial.config.run.steps:
            return
        number = trial.number_at(step)
        scores = trial.scores[number]
        is_new, scores[run] = run not in scores, score
        if is_new and len(scores) == len(trial.runs):
            with warnings.catch_warnings(action="ignore"):  # a resumed trial may repeat a report
                trial.handle.report(statistics.fmean(scores.values()), number)
            if trial.handle.should_prune():
                yield from self._close(trial, "PRUNED")

    def ended(self, outcome: Outcome) -> Iterator[str]:
        if (trial := self._open.get(outcome.run)) is None:
            return
        if outcome.score is None or not math.isfinite(outcome.score):
            yield from self._close(trial, "FAIL")
            return
        if outcome.state == "skipped":
            trial.recall(outcome.run)
        trial.finals.append(outcome.score)
        if len(trial.finals) == len(trial.runs):
            self._close(trial, "COMPLETE", statistics.fmean(trial.finals))

    def _close(self, trial: _Trial, state: str, score: float | None = None) -> list[str]:
        trial.study.tell(trial.handle, state, score)
        for run in trial.runs:
            del self._open[run]
        return trial.runs
