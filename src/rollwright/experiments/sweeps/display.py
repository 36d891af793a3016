"""Seeing many runs through, and telling the user how they go."""

import collections
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import rich.console
import rich.progress

from rollwright.errors import RollwrightError, SettingError
from rollwright.experiments.config import Config
from rollwright.experiments.sweeps.dispatcher import Dispatcher, Outcome, Planner
from rollwright.experiments.sweeps.file import Sweep
from rollwright.experiments.sweeps.processes import Pool
from rollwright.experiments.sweeps.search import Study
from rollwright.training.concurrency import DeferredSignals

_SECONDS_BETWEEN_LINES = 10.0


class FailedRunsError(RollwrightError):
    """Some runs failed, and the others have ended."""

    exit_status = 1


class _Display:
    """A line for each run that ends, above the progress of the rest."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._printed_at = self._refreshed_at = time.monotonic()
        console = rich.console.Console()
        columns = rich.progress.BarColumn(12), "{task.description}"
        self._bar = rich.progress.Progress(
            *columns, console=console, transient=True, refresh_per_second=4
        )
        self._task = self._bar.add_task("starting", total=None)
        self._is_live = console.is_terminal
        self._code_paths: set[str] = set()

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._bar.stop()

    def announce(self, outcome: Outcome) -> None:
        if outcome.state != "skipped":
            detail = outcome.cause or ("" if outcome.score is None else f"{outcome.score:.2f}")
            state = "failed" if outcome.state == "refused" else outcome.state
            print(f"{state:<10}{outcome.run}  {detail}".rstrip(), flush=True)

    def refresh(self) -> None:
        for path in sorted(self._dispatcher.code_paths - self._code_paths):
            self._code_paths.add(path)
            print(f"Workers train with {path}", flush=True)
        if time.monotonic() - self._refreshed_at < 0.2:
            return
        dispatcher, self._refreshed_at = self._dispatcher, time.monotonic()
        under_way, configs = dispatcher.steps, dispatcher.configs
        ended, total = len(configs) - len(under_way), len(configs) + dispatcher.unproposed
        shares = (min(step / max(configs[run].run.steps, 1), 1) for run, step in under_way.items())
        done = (ended + sum(shares)) / max(total, 1)
        status = f"{done:.0%} done; {ended:,} of {total:,} runs have ended"
        self._bar.update(self._task, completed=done, total=1, description=status)
        if not self._is_live and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            print(status, flush=True)
            self._printed_at = time.monotonic()


def show_plan(plan: Sweep, total: int, root: Path) -> None:
    """List the runs."""
    for name, config in plan.runs.items():
        print(f"{name}: {config.run.steps:,} steps")
    for variant, search in plan.searches:
        print(f"{variant.name}: {search.trials} trials of {', '.join(search.space)}")
    print(f"{total:,} runs, in {root}")


def train(
    root: Path,
    runs: Mapping[str, Config],
    pool: Pool,
    advice: str,
    planner: Planner | None = None,
    *,
    strict: bool = False,
) -> tuple[list[Outcome], dict[str, Config]]:
    """How the runs ended; and their configs, with those that the planner added.

    If `strict`, an agent that cannot be built is the user's mistake, and ends the command.
    """
    dispatcher, outcomes = Dispatcher(root, pool, planner), []
    dispatcher.add(runs)
    with DeferredSignals() as signals, _Display(dispatcher) as display:
        while not dispatcher.done and signals.received is None:
            for outcome in dispatcher.poll():
                if strict and outcome.state == "refused":
                    raise SettingError(outcome.cause)
                display.announce(outcome)
                outcomes += [] if outcome.state == "restarted" else [outcome]
            display.refresh()
    if signals.received:
        print(f"Interrupted. To go on: {advice}", file=sys.stderr)
    signals.deliver(advice)
    return outcomes, dispatcher.configs


def summarise(outcomes: list[Outcome]) -> None:
    """Each variant's mean score."""
    scores = collections.defaultdict(list)
    for outcome in sorted(outcomes):
        if outcome.score is not None:
            scores[outcome.run.rpartition("/")[0] or "Final evaluation"].append(outcome.score)
    width = max(map(len, scores), default=0) + 1
    for variant, each in scores.items():
        with np.errstate(invalid="ignore"):  # a score need not be finite
            spread = f" ± {np.std(each, ddof=1):.2f} over {len(each)} seeds" if each[1:] else ""
            print(f"{variant + ':':<{width}} {np.mean(each):.2f}{spread}")


def show_best(study: Study) -> None:
    """A search's best trial."""
    if (best := study.best) is None:
        print(f"{study.variant.name}: no trial was completed.")
        return
    drawn = ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in best.params.items()
    )
    print(f"{study.variant.name}: trial {best.number} is best, with {best.value:.2f}: {drawn}")
    print(f"  Its settings are in {study.folder / 'best.yaml'}")


def conclude(root: Path, outcomes: list[Outcome]) -> None:
    """Count the runs, and raise an error if any failed."""
    failures = [each for each in outcomes if each.state in ("failed", "refused")]
    counts = collections.Counter(str(each.state) for each in outcomes)
    words = {"finished": "finished", "skipped": "had finished before", "pruned": "pruned"}
    tally = [f"{counts[state]} {word}" for state, word in words.items() if counts[state]]
    print(", ".join([*tally, f"{len(failures)} failed"]) + ".", flush=True)
    if len(failures) < len(outcomes):
        print(f"To compare them: rollwright report {shlex.quote(str(root))}")
    lines = [f"{len(failures):,} of {len(outcomes):,} runs failed."]
    for cause in dict.fromkeys(failure.cause for failure in failures):
        lines += [cause, *(f"  {root / each.run}" for each in failures if each.cause == cause)]
    if failures:
        raise FailedRunsError("\n".join(lines))
