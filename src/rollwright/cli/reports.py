"""The `report` command. The docstring is the help."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any

import tyro

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, checked

_MOST_LINES = 30


def report(
    runs: Annotated[tuple[str, ...], tyro.conf.arg(metavar="RUN...", help_behavior_hint="")],
    /,
    out: Path = Path("report"),
    metric: str | None = None,
    at: float | None = None,
    env: str | None = None,
    ranges: str = "{}",
) -> None:
    """Compare runs: curves, intervals, and the settings that differ.

    Args:
        runs: Run folders, SB3's logs, or folders that hold them. NAME=PATH names what is there.
        out: The folder for the page, pictures and tables. An earlier report's are replaced.
        metric: A column of progress.csv, such as eval/mean_reward. Default: rollout/ep_rew_mean,
            unless there are only evaluations.
        at: Score every run at this step, finished or not. Default: finished ones, at their end.
        env: The environment of logs that do not name theirs.
        ranges: The scores that count as 0 and 1 over several environments, in YAML, such as
            "{CartPole-v1: [22, 500]}". Default: those of the worst and best run.
    """
    from rollwright.experiments.reports import report as reporting
    from rollwright.experiments.reports import tables
    from rollwright.storage import yaml_files

    if not runs:
        raise SettingError("Name the runs to compare, as in: rollwright report runs")
    comparison = reporting.compare(
        runs,
        metric,
        at=checked("--at", at, checks.optional(checks.count())),
        env=env,
        ranges=checked("--ranges", yaml_files.parse(ranges, "--ranges"), _ranges),
    )
    page = reporting.write(comparison, out)

    lines = [["environment", "variant", f"IQM of {comparison.metric}", "95% interval", "runs"]]
    for row in tables.scores(comparison).rows:
        place, variant, value, low, high, _, scored, total, *_ = map(tables.shown, row)
        count = scored if scored == total else f"{scored} of {total}"
        lines.append([place, variant, value, low and f"{low} to {high}", count])
    lines, hidden = lines[:_MOST_LINES], len(lines) - _MOST_LINES
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if hidden > 0:
        print(f"and {hidden:,} more")
    sys.stdout.flush()
    for note in comparison.notes:
        print(f"note: {tables.printable(note)}", file=sys.stderr)
    print(f"Wrote {tables.printable(page)}, with its pictures and tables beside it")


def _ranges(value: Any) -> dict[str, tuple[float, float]]:
    try:
        ranges = {str(env): (float(low), float(high)) for env, (low, high) in value.items()}
        if all(math.isfinite(high - low) and high != low for low, high in ranges.values()):
            return ranges
    except (AttributeError, TypeError, ValueError):
        pass
    raise Expected('two different scores for each environment, as in "{CartPole-v1: [22, 500]}"')
