"""Read runs, compare them, and write the report's files."""

import math
from collections.abc import Sequence
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.experiments.reports import page, tables
from rollwright.experiments.reports.comparison import Comparison, Ranges
from rollwright.experiments.reports.curves import EVALUATION_RETURN, TRAINING_RETURN
from rollwright.experiments.reports.finding import find_runs
from rollwright.experiments.reports.variants import group_runs
from rollwright.storage.atomic import remove, require_own_page, write_file


def compare(
    paths: Sequence[str],
    metric: str | None = None,
    *,
    at: int | None = None,
    env: str | None = None,
    ranges: Ranges | None = None,
) -> Comparison:
    """Each path may be NAME=PATH. The other arguments are those of `rollwright report`."""
    notes: list[str] = []
    runs = find_runs(paths, metric or TRAINING_RETURN, notes)
    if metric is None and runs and all(run.only_evaluations for run in runs):
        return compare(paths, EVALUATION_RETURN, at=at, env=env, ranges=ranges)
    if metric is None and any(run.only_evaluations for run in runs):
        notes.append(
            f"Some runs have only evaluations. For those, pass --metric {EVALUATION_RETURN}."
        )
    if not any(run.curve for run in runs):
        causes = dict.fromkeys([*notes, *(run.remark for run in runs)])
        raise StorageError(f"There is nothing to report. {' '.join(list(causes)[:3])}")
    return Comparison(
        group_runs(runs, env, notes), metric or TRAINING_RETURN, at, ranges or {}, notes
    )


def write(comparison: Comparison, folder: Path) -> Path:
    """Write every file, over those of an earlier report. Returns the page."""
    from rollwright.experiments.reports import pictures  # noqa: PLC0415 - slow to import

    paths = {name: folder / f"{name}.png" for name in ("scores", "steps", "time", "improvement")}
    files = [*paths.values(), *(folder / f"{n}.csv" for n in ("scores", "runs", "improvement"))]
    require_own_page(folder / "report.html", page.BEGINNING, files)
    for path in paths.values():
        remove(path)  # this report may have no such picture
    pictures.draw_curves(paths["steps"], comparison, "steps")
    every = (run.curve for result in comparison.everything for run in result.group.runs)
    if any(curve and math.isfinite(curve.seconds[0]) for curve in every):
        pictures.draw_curves(paths["time"], comparison, "seconds")
    if any(result.counted for result in comparison.everything):
        pictures.draw_scores(paths["scores"], comparison)
    if comparison.improvements:
        pictures.draw_improvements(paths["improvement"], comparison)
    contents = {
        "scores.csv": tables.scores(comparison, with_settings=True).to_csv(),
        "runs.csv": tables.runs(comparison).to_csv(),
        "improvement.csv": tables.improvements(comparison).to_csv(),
        "report.html": page.render(comparison, {n: p for n, p in paths.items() if p.exists()}),
    }
    for name, content in contents.items():
        write_file(folder / name, content)
    return folder / "report.html"
