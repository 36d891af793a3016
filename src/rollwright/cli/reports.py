"""The `report` command. The docstring is the help."""

from pathlib import Path
from typing import Annotated

import tyro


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
    from rollwright.storage import yaml_files

    given = yaml_files.parse(ranges, "--ranges")
    reporting.report(runs, out=out, metric=metric, at=at, env=env, ranges=given)
