"""Which runs count, how each variant scores, what a reader should be warned of, and the tables."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.errors import SettingError, unknown
from rollwright.experiments.reports import statistics
from rollwright.experiments.reports.finding import Curve
from rollwright.experiments.reports.statistics import Estimate
from rollwright.experiments.reports.variants import Group, differing
from rollwright.logging.tables import as_csv
from rollwright.settings.schedules import Floats

MOST_COMPARED = 10
"""How many of the best variants get a colour, and are compared in pairs."""
OVERALL = "all, normalised"
_NEARLY = 0.9  # of some length; a log ends with its last row, not with the last step
_COVERS = 0.95  # a log that comes this near to a step counts as reaching it

Ranges = Mapping[str, Sequence[float]]


@dataclasses.dataclass
class Result:
    """A group, with the curves that count by their runs' places in it. The last value scores."""

    group: Group
    counted: dict[int, Curve]

    def __post_init__(self) -> None:
        self.env, self.variant = self.group.env, self.group.variant
        ends = np.reshape([[row[-1] for row in curve] for curve in self.counted.values()], (-1, 3))
        self.scores: Floats = ends[:, 2]
        self.steps, self.seconds, _ = map(float, np.median(ends, 0) if len(ends) else [np.nan] * 3)
        self.estimate = statistics.estimate_mean([self.scores]) if len(ends) else Estimate(np.nan)


class Comparison:
    """Scores are taken at step `at`, or else at the end of each finished run."""

    def __init__(
        self, groups: Sequence[Group], metric: str, at: int | None, ranges: Ranges, notes: list[str]
    ) -> None:
        self.metric, self.at, self.notes = metric, at, notes
        self.results: dict[str, list[Result]] = collections.defaultdict(list)
        """By environment, the best first."""
        for group in groups:
            self.results[group.env].append(Result(group, self._counted(group)))
        for results in self.results.values():
            results.sort(key=lambda result: -np.nan_to_num(result.estimate.value, nan=-np.inf))
        if absent := ranges.keys() - self.results.keys():
            raise SettingError(f"--ranges: {unknown('environment', min(absent), self.results)}")
        self._scores: dict[str, dict[str, Floats]] = collections.defaultdict(dict)
        places = collections.defaultdict(list)
        for env, results in self.results.items():
            for place, result in enumerate(results):
                places[result.variant].append((place + 0.5) / len(results))
                if result.counted:
                    self._scores[result.variant][env] = result.scores
        self.ranges: dict[str, Sequence[float]] = {}
        """The scores that count as 0 and 1 in each environment."""
        self.overall = self._overall(ranges)
        """Over all the environments, if there are several. The best is first."""
        rest = sorted(places.keys() - self.overall.keys(), key=lambda v: (np.mean(places[v]), v))
        self.variants = [*self.overall, *rest]
        self.improvements = self._improvements()
        self._warn()

    @property
    def everything(self) -> list[Result]:
        """The results of all the environments."""
        return list(itertools.chain(*self.results.values()))

    def _counted(self, group: Group) -> dict[int, Curve]:
        curves = {index: run.curve for index, run in enumerate(group.runs) if run.curve}
        longest = max((curve.steps[-1] for curve in curves.values()), default=0)
        counted, seeds = {}, dict[str, int]()
        for index, curve in curves.items():
            run = group.runs[index]
            if not run.config and curve.steps[-1] < _NEARLY * longest:
                run.status, run.remark = "unfinished", "It is much shorter than its longest peer."
            if self.at is None and run.status != "finished":
                continue
            if self.at is not None and not curve.steps[0] <= self.at <= curve.steps[-1] / _COVERS:
                run.remark = f"{run.remark} Its log does not cover step {self.at:,}.".strip()
            elif run.config.get("seed") is not None and (
                (first := seeds.setdefault(str(run.config["seed"]), index)) != index
            ):
                run.remark = f"It repeats the settings and seed of {group.runs[first].path}."
            else:
                counted[index] = curve if self.at is None else curve.until(self.at)
        return counted

    def _overall(self, given: Ranges) -> dict[str, Estimate]:
        envs = sorted({env for scores in self._scores.values() for env in scores})
        whole = {name: scores for name, scores in self._scores.items() if len(scores) == len(envs)}
        if len(envs) < 2:
            return {}
        if partial := sorted(self._scores.keys() - whole.keys()):
            self.notes.append(
                f"Without scores in every environment, these have no overall one: {_some(partial)}."
            )
        if len(whole) < 2 and not (whole and len(given) >= len(envs)):
            return {}  # alone on its own scale, a variant's score would mean nothing
        for env in envs:
            pooled = np.concatenate([scores[env] for scores in whole.values()])
            self.ranges[env] = given.get(env, (pooled.min(), pooled.max()))
        overall = {
            name: statistics.estimate_mean(
                [_scaled(scores[env], *self.ranges[env]) for env in envs]
            )
            for name, scores in whole.items()
        }
        return dict(sorted(overall.items(), key=lambda item: -item[1].value))

    def _improvements(self) -> dict[tuple[str, str], tuple[Estimate, int]]:
        """For pairs of variants: the chance, and the number of environments that both ran in."""
        found = {}
        for pair in itertools.combinations(self.variants[:MOST_COMPARED], 2):
            first, second = (self._scores.get(name, {}) for name in pair)
            strata = [(first[env], second[env]) for env in first if env in second]
            if all(sum(len(both[side]) for both in strata) > 1 for side in (0, 1)):
                found[pair] = statistics.estimate_improvement(strata), len(strata)
        return found

    def _warn(self) -> None:
        notes, results = self.notes, self.everything
        absent = [
            f"{run.path} ({run.status if run.status != 'finished' else run.remark.rstrip('.')})"
            for result in results
            for index, run in enumerate(result.group.runs)
            if index not in result.counted
        ]
        if absent:
            total = sum(len(result.group.runs) for result in results)
            notes.append(
                f"Scores leave out {len(absent)} of {total} runs, which flatters a variant whose "
                f"bad runs stopped: {_some(absent, 3)}."
            )
        for env, here in self.results.items():
            steps = [result.steps for result in here if result.counted]
            if steps and min(steps) < _NEARLY * max(steps):
                notes.append(
                    f"In {env}, variants are scored after {min(steps):,.0f} to {max(steps):,.0f} "
                    f"steps. To score all at one step, pass --at {min(steps):.0f}."
                )
            names = differing([result.group for result in here])
            if tasks := [
                n
                for n in names
                if n.startswith("env_kwargs.")
                or n in ("tasks", "horizon", "env_wrapper", "vec_env_wrapper")
            ]:
                notes.append(
                    f"In {env}, variants differ in {_some(tasks)}, so their tasks may too."
                )
        counts = [len(result.counted) for result in results if result.counted]
        if any(count < statistics.FEWEST_RUNS for count in counts):
            notes.append(
                f"A variant with fewer than {statistics.FEWEST_RUNS} runs has no interval: "
                "its place may be luck."
            )


def _scaled(scores: Floats, low: float, high: float) -> Floats:
    return (scores - low) / (high - low) if high != low else np.full_like(scores, 0.5)


def _some(names: Sequence[str], most: int = 5) -> str:
    return "; ".join(names[:most]) + f"; and {len(names) - most} more" * (len(names) > most)


# Tables, for the page, the console and CSV files


class Table(NamedTuple):
    """Cells are text or numbers; None and NaN are blank."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def to_csv(self) -> bytes:
        """The content of a file that spreadsheets can open safely."""
        return as_csv(map(_csv_cell, row) for row in (self.header, *self.rows))


def printable(name: object) -> str:
    """Text on one line, with control characters and undecodable bytes spelt out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(name))


def shown(cell: Any) -> str:
    """A cell for people to read: four digits are enough."""
    if _is_blank(cell):
        return ""
    if isinstance(cell, str):
        return printable(cell)
    return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:z.4g}"


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _csv_cell(cell: Any) -> str:
    if _is_blank(cell):
        return ""
    if not isinstance(cell, str):
        return f"{cell:.10g}" if isinstance(cell, float) else str(cell)
    return printable(cell)


def score_table(comparison: Comparison, *, with_settings: bool = False) -> Table:
    """A row for each variant in each environment, and over all of them."""
    results = comparison.everything
    names = differing([result.group for result in results]) if with_settings else []
    header = ["environment", "variant", "iqm", "low", "high", "mean", "scored", "runs"]
    rows: list[list[Any]] = []
    for variant, estimate in comparison.overall.items():
        own = [result for result in results if result.variant == variant]
        counts = sum(len(each.counted) for each in own), sum(len(each.group.runs) for each in own)
        rows.append([OVERALL, variant, *estimate, None, *counts, *[None] * (2 + len(names))])
    rows += [
        [
            *(each.env, each.variant, *each.estimate, each.scores.mean() if each.counted else None),
            *(len(each.counted), len(each.group.runs), each.steps, each.seconds),
            *map(each.group.settings.get, names),
        ]
        for each in results
    ]
    return Table([*header, "steps", "seconds", *(f"config.{name}" for name in names)], rows)


def improvement_table(comparison: Comparison) -> Table:
    """A row for each pair of variants."""
    return Table(
        ["variant", "against", "probability", "low", "high", "environments"],
        [[*pair, *chance, count] for pair, (chance, count) in comparison.improvements.items()],
    )


def settings_table(comparison: Comparison, env: str) -> Table:
    """A row for each variant in an environment, or none if all have the same settings."""
    groups = [result.group for result in comparison.results[env] if result.group.settings]
    names = differing(groups)
    rows = [[g.variant, *(str(g.settings.get(name, "")) for name in names)] for g in groups]
    return Table(["variant", *names], rows if names else [])


def run_table(comparison: Comparison) -> Table:
    """A row for each run. Only those that count have a score."""
    rows = []
    for result in comparison.everything:
        for index, run in enumerate(result.group.runs):
            curve = result.counted.get(index, run.curve)
            steps, seconds, score = [row[-1] for row in curve] if curve else [None] * 3
            about = [result.env, result.variant, str(run.path), str(run.config.get("seed", ""))]
            score = score if index in result.counted else None
            rows.append([*about, run.status, score, steps, seconds, run.remark])
    header = ["environment", "variant", "run", "seed", "status", "score", "steps", "seconds"]
    return Table([*header, "remark"], rows)
