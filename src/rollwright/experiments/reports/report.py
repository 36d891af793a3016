"""Read runs, compare them, and write the report's files."""

import base64
import dataclasses
import html
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.errors import SettingError, StorageError
from rollwright.experiments.reports.comparison import (
    MOST_COMPARED,
    OVERALL,
    Comparison,
    Ranges,
    Table,
    improvement_table,
    printable,
    run_table,
    score_table,
    settings_table,
    shown,
)
from rollwright.experiments.reports.finding import EVALUATION_RETURN, TRAINING_RETURN, find_runs
from rollwright.experiments.reports.variants import group_runs
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, checked
from rollwright.storage.atomic import PathLike, remove, require_own_page, write_file

_MOST_LINES = 30
BEGINNING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
"""
"""Tells an earlier report from somebody else's page."""
_HEAD = """<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
p { color: #555 }
img { display: block; max-width: 100%; margin: 1em 0 }
ul { background: #fff6df; border-left: 4px solid #e69f00; padding: 0.7em 1em 0.7em 2em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 0.25em 0.7em; text-align: left; border-bottom: 1px solid #e6e6e6 }
tbody tr:hover { background: #f4f7fa }
.number { text-align: right; white-space: nowrap }
summary { cursor: pointer }
</style>
"""


def render(comparison: Comparison, pictures: Mapping[str, Path]) -> bytes:
    """The page, with these pictures inside it."""
    return (BEGINNING + _HEAD + "\n".join(_parts(comparison, pictures)) + "\n</html>\n").encode()


def _parts(comparison: Comparison, pictures: Mapping[str, Path]) -> Iterator[str]:
    def picture(name: str, description: str) -> str:
        if name not in pictures:
            return ""
        content = base64.b64encode(pictures[name].read_bytes()).decode()
        return f'<img alt="{description}" src="data:image/png;base64,{content}">'

    runs, envs = run_table(comparison), list(comparison.results)
    where = envs[0] if len(envs) == 1 else f"{len(envs)} environments"
    variants = _count(len(comparison.variants), "variant")
    title = f"{_count(len(runs.rows), 'run')} of {variants} in {where}"
    yield _tag("title", title) + _tag("h1", title)
    if comparison.notes:
        yield f"<ul>{''.join(_tag('li', note) for note in comparison.notes)}</ul>"

    yield _tag("h2", "Scores")
    when = "its end" if comparison.at is None else f"step {comparison.at:,}"
    yield _tag(
        "p",
        f"A run's score is its {comparison.metric} at {when}. Dots are interquartile means (iqm), "
        "bars are 95% intervals (low to high), and ticks are runs.",
    )
    if ranges := comparison.ranges:
        spans = (f"{env}: {shown(low)} to {shown(high)}" for env, (low, high) in ranges.items())
        yield _tag(
            "p",
            "For the overall score, every environment counts equally, and is resampled by itself. "
            f"These scores become 0 to 1. {'; '.join(spans)}.",
        )
    yield picture("scores", "The scores of the table below") + _table(score_table(comparison))

    yield _tag("h2", "Learning curves")
    yield _tag(
        "p",
        "Interquartile means, with pointwise 95% intervals. Along time, a run keeps its first "
        "and last values outside its log. Seconds are wall-clock time, compilation included: they "
        "depend on the machine, and on what else it was running.",
    )
    yield picture("steps", "Curves against steps") + picture("time", "Curves against time")

    yield _tag("h2", "Probability of improvement")
    if comparison.improvements:
        best = f" Only the best {MOST_COMPARED} are compared." * (
            len(comparison.variants) > MOST_COMPARED
        )
        yield _tag(
            "p",
            "The chance that a run of one variant scores higher than a run of another, averaged "
            "over the environments that both ran in, with ties as half, and its 95% "
            f"interval.{best}",
        )
        yield picture("improvement", "The probabilities of the table below")
        pairs = _table(improvement_table(comparison))
        yield f"<details><summary>As a table</summary>{pairs}</details>"
    else:
        yield _tag("p", "This needs two variants in one environment, with several runs each.")

    yield _tag("h2", "Settings that differ")
    differences = {env: table for env in envs if (table := settings_table(comparison, env)).rows}
    for env, table in differences.items():
        is_wide = len(table.header) > len(table.rows) + 1
        header, *rows = zip(table.header, *table.rows, strict=True)
        yield _tag("h3", env) + _table(Table(header, rows) if is_wide else table)
    if not differences:
        yield _tag("p", "None, within an environment, among the runs that have a config.")

    yield _tag("h2", "Runs") + _table(runs)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tag(name: str, text: str, is_number: bool = False) -> str:
    """The only way by which a name reaches the page."""
    opening = f'{name} class="number"' if is_number else name
    return f"<{opening}>{html.escape(printable(text))}</{name}>"


def _table(table: Table) -> str:
    numeric = [not isinstance(cell, str) for cell in table.rows[0]]

    def row(tag: str, cells: Sequence[Any]) -> str:
        pairs = zip(cells, numeric, strict=True)
        return f"<tr>{''.join(_tag(tag, shown(cell), kind) for cell, kind in pairs)}</tr>\n"

    head, body = row("th", table.header), "".join(row("td", cells) for cells in table.rows)
    return f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


class Score(NamedTuple):
    """How one variant did in one environment."""

    environment: str
    """Its id; or "all, normalised" for the score over several."""
    variant: str
    """The name that the report gives it."""
    iqm: float
    """The interquartile mean of its runs' scores."""
    low: float
    """The 95% interval's lower end; NaN with fewer than three runs."""
    high: float
    """Its upper end."""
    runs: tuple[float, ...]
    """Each run's score, within one environment."""


@dataclasses.dataclass(frozen=True)
class Report:
    """What a report found. It prints as its table of scores, and a notebook shows its curves."""

    page: Path
    """`report.html`, which has the pictures and tables beside it."""
    scores: list[Score]
    """By environment, the best variant first."""
    improvements: dict[tuple[str, str], tuple[float, float, float]]
    """For pairs of variants: the chance that a run of the first is better, and its 95% interval."""
    notes: list[str]
    """What a reader should be warned of."""
    _table: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self._table

    def _repr_png_(self) -> bytes:
        return self.page.with_name("steps.png").read_bytes()


def report(
    *runs: Any,
    out: PathLike = "report",
    metric: str | None = None,
    at: float | None = None,
    env: str | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
) -> Report:
    """Compare runs, print their scores and write a page about them, as `rollwright report` does.

    Args:
        *runs: Run folders, SB3's logs, folders that hold them, or what `rw.train` and `rw.sweep`
            return. A dictionary of any of those gives them names.
        out: The folder for the page, pictures and tables. An earlier report's are replaced.
        metric: A column of `progress.csv`. Default: `rollout/ep_rew_mean`, unless there are only
            evaluations.
        at: Score every run at this step, finished or not. Default: finished ones, at their end.
        env: The environment of logs that do not name theirs.
        ranges: For each environment, the scores that count as 0 and 1 in the overall score.
    """
    if not (paths := list(_paths(runs))):
        raise SettingError("Name the runs to compare, as in: rollwright report runs")
    comparison = compare(
        paths,
        checked("--metric", metric, checks.optional(checks.text)),
        at=checked("--at", at, checks.optional(checks.count())),
        env=env,
        ranges=checked("--ranges", ranges, checks.optional(_ranges)),
    )
    page = write(comparison, Path(checked("out", out, checks.text)))
    print(table := _as_text(comparison), flush=True)
    for note in comparison.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    print(f"Wrote {printable(page)}, with its pictures and tables beside it")
    scores = [Score(OVERALL, name, *each, ()) for name, each in comparison.overall.items()]
    for each in comparison.everything:
        scores.append(Score(each.env, each.variant, *each.estimate, tuple(each.scores.tolist())))
    chances = {pair: chance for pair, (chance, _) in comparison.improvements.items()}
    return Report(page, scores, dict(chances), comparison.notes, table)


def _paths(runs: Any, name: str = "") -> Iterator[str]:
    if isinstance(runs, Mapping):
        for key, item in runs.items():
            yield from _paths(item, f"{key}=")
    elif isinstance(runs, Iterable) and not isinstance(runs, str):
        for item in runs:
            yield from _paths(item, name)
    else:
        yield name + checked("A run", runs, checks.text)


def _ranges(value: Any) -> dict[str, tuple[float, float]]:
    try:
        ranges = {str(env): (float(low), float(high)) for env, (low, high) in value.items()}
        if all(math.isfinite(high - low) and high != low for low, high in ranges.values()):
            return ranges
    except (AttributeError, TypeError, ValueError):
        pass
    raise Expected('two different scores for each environment, as in "{CartPole-v1: [22, 500]}"')


def _as_text(comparison: Comparison) -> str:
    lines = [["environment", "variant", f"IQM of {comparison.metric}", "95% interval", "runs"]]
    for row in score_table(comparison).rows:
        place, variant, value, low, high, _, scored, total, *_ = map(shown, row)
        count = scored if scored == total else f"{scored} of {total}"
        lines.append([place, variant, value, low and f"{low} to {high}", count])
    lines, hidden = lines[:_MOST_LINES], len(lines) - _MOST_LINES
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return text + f"\nand {hidden:,} more" * (hidden > 0)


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
    require_own_page(folder / "report.html", BEGINNING, files)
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
        "scores.csv": score_table(comparison, with_settings=True).to_csv(),
        "runs.csv": run_table(comparison).to_csv(),
        "improvement.csv": improvement_table(comparison).to_csv(),
        "report.html": render(comparison, {n: p for n, p in paths.items() if p.exists()}),
    }
    for name, content in contents.items():
        write_file(folder / name, content)
    return folder / "report.html"
