"""A comparison as tables, for the page, the console and CSV files."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollwright.experiments.reports.comparison import Comparison
from rollwright.experiments.reports.variants import differing
from rollwright.logging.tables import as_csv

OVERALL = "all, normalised"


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


def scores(comparison: Comparison, *, with_settings: bool = False) -> Table:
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


def improvements(comparison: Comparison) -> Table:
    """A row for each pair of variants."""
    return Table(
        ["variant", "against", "probability", "low", "high", "environments"],
        [[*pair, *chance, count] for pair, (chance, count) in comparison.improvements.items()],
    )


def settings(comparison: Comparison, env: str) -> Table:
    """A row for each variant in an environment, or none if all have the same settings."""
    groups = [result.group for result in comparison.results[env] if result.group.settings]
    names = differing(groups)
    rows = [[g.variant, *(str(g.settings.get(name, "")) for name in names)] for g in groups]
    return Table(["variant", *names], rows if names else [])


def runs(comparison: Comparison) -> Table:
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
