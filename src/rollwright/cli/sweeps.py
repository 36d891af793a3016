"""The `sweep` command, and what it shares with `train --seeds`. The docstring is the help."""

import collections
import contextlib
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import rich.console
import rich.progress

from rollwright.cli.output import advising
from rollwright.errors import SettingError, import_extra
from rollwright.experiments.sweeps.dispatcher import Dispatcher, Outcome
from rollwright.settings import checks
from rollwright.settings.declaration import checked

if TYPE_CHECKING:
    from rollwright.experiments.config import Config
    from rollwright.experiments.sweeps.dispatcher import Outcome, Planner
    from rollwright.experiments.sweeps.processes import Pool
    from rollwright.experiments.sweeps.search import Study


_SECONDS_BETWEEN_LINES = 10.0


class Display:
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


def sweep(
    file: Path,
    /,
    out: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> None:
    """Run the experiments that a YAML file lists.

    Running it again skips the runs that have finished, and resumes the others.

    Args:
        file: YAML with algorithms, environments, seeds, any settings, and a grid or a search.
        out: The folder for the runs. Default: runs/ and the file's name.
        workers: How many processes train. Default: one for each core, or thread of the cluster.
        scheduler: The address of a Dask scheduler, to train on its cluster.
        dry_run: Check the file and list its runs, but train nothing.
    """
    from rollwright.experiments.run_folder import claimed
    from rollwright.experiments.sweeps import file as sweep_file
    from rollwright.experiments.sweeps import folders
    from rollwright.experiments.sweeps.search import Searches, Study

    workers = checked("--workers", workers, checks.optional(checks.count()))
    plan, root = sweep_file.read(file), out or Path("runs", file.stem)
    total = len(plan.runs) + len(plan.seeds) * sum(search.trials for _, search in plan.searches)
    if dry_run:
        folders.require_unchanged(root, plan.runs)
        for name, config in plan.runs.items():
            print(f"{name}: {config.run.steps:,} steps")
        for variant, search in plan.searches:
            print(f"{variant.name}: {search.trials} trials of {', '.join(search.space)}")
        print(f"{total:,} runs, in {root}")
        return
    advice = "run the same command again"
    with claimed(root), advising(advice), contextlib.ExitStack() as stack:
        folders.require_unchanged(root, plan.runs)
        pool = stack.enter_context(contextlib.closing(_pool(root, total, workers, scheduler)))
        studies = [Study(root, *each, plan.seeds) for each in plan.searches]
        place = "" if pool.size else " There are none yet: it starts when one joins."
        print(f"Sweeping {total:,} runs into {root}, on {_count(pool.size)}.{place}", flush=True)
        planner = Searches(studies, plan.seeds) if studies else None
        outcomes = _train(root, plan.runs, pool, advice, planner)
    _summarise([each for each in outcomes if each.run in plan.runs])
    for study in studies:
        _show_best(study)
    _conclude(root, outcomes)


def train_seeds(root: Path, config: "Config", count: int, workers: int | None) -> None:
    """Do `train --seeds`, in an empty folder that the caller has claimed."""
    from rollwright.experiments.run_folder import SEEDS
    from rollwright.experiments.sweeps import folders

    try:
        finish_seeds(root, folders.plan_seeds(root, config, count), workers)
    except SettingError:
        if not any(root.glob("seed-*")):  # a mistake leaves nothing
            (root / SEEDS).unlink(missing_ok=True)
        raise


def finish_seeds(root: Path, runs: Mapping[str, "Config"], workers: int | None) -> None:
    """Finish the runs of `train --seeds`, in a folder that the caller has claimed."""
    from rollwright.experiments.run_folder import resume_command

    workers = checked("--workers", workers, checks.optional(checks.count()))
    config, advice = next(iter(runs.values())), resume_command(root)
    with advising(advice), contextlib.closing(_pool(root, len(runs), workers, None)) as pool:
        print(
            f"Training {len(runs)} seeds of {config.algorithm} on {config.env} for "
            f"{config.run.steps:,} steps each, on {_count(pool.size)}, in {root}",
            flush=True,
        )
        outcomes = _train(root, runs, pool, advice, strict=True)
    _summarise(outcomes)
    _conclude(root, outcomes)


def _pool(root: Path, runs: int, workers: int | None, scheduler: str | None) -> "Pool":
    if scheduler is None:
        from rollwright.experiments.sweeps.processes import LocalPool, usable_cores

        return LocalPool(root, min(workers or len(usable_cores()), runs))
    import_extra("distributed", "--scheduler", "sweeps")
    from rollwright.experiments.sweeps.cluster import ClusterPool

    return ClusterPool(root, scheduler, workers)


def _train(
    root: Path,
    runs: Mapping[str, "Config"],
    pool: "Pool",
    advice: str,
    planner: "Planner | None" = None,
    *,
    strict: bool = False,
) -> list["Outcome"]:
    """If `strict`, an agent that cannot be built is the user's mistake, and ends the command."""
    pass
    from rollwright.experiments.sweeps.dispatcher import Dispatcher
    from rollwright.training.concurrency import DeferredSignals

    dispatcher, outcomes = Dispatcher(root, pool, planner), []
    dispatcher.add(runs)
    with DeferredSignals() as signals, Display(dispatcher) as display:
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
    return outcomes


def _count(workers: int) -> str:
    return f"{workers} worker{'' if workers == 1 else 's'}"


def _summarise(outcomes: list["Outcome"]) -> None:
    import numpy as np

    scores = collections.defaultdict(list)
    for outcome in sorted(outcomes):
        if outcome.score is not None:
            scores[outcome.run.rpartition("/")[0] or "Final evaluation"].append(outcome.score)
    width = max(map(len, scores), default=0) + 1
    for variant, each in scores.items():
        with np.errstate(invalid="ignore"):  # a score need not be finite
            spread = f" ± {np.std(each, ddof=1):.2f} over {len(each)} seeds" if each[1:] else ""
            print(f"{variant + ':':<{width}} {np.mean(each):.2f}{spread}")


def _show_best(study: "Study") -> None:
    if (best := study.best) is None:
        print(f"{study.variant.name}: no trial was completed.")
        return
    drawn = ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in best.params.items()
    )
    print(f"{study.variant.name}: trial {best.number} is best, with {best.value:.2f}: {drawn}")
    print(f"  Its settings are in {study.folder / 'best.yaml'}")


def _conclude(root: Path, outcomes: list["Outcome"]) -> None:
    """Any failure makes the exit status 1."""
    failures = [each for each in outcomes if each.state in ("failed", "refused")]
    counts = collections.Counter(str(each.state) for each in outcomes)
    words = {"finished": "finished", "skipped": "had finished before", "pruned": "pruned"}
    tally = [f"{counts[state]} {word}" for state, word in words.items() if counts[state]]
    print(", ".join([*tally, f"{len(failures)} failed"]) + ".", flush=True)
    for cause in dict.fromkeys(failure.cause for failure in failures):
        folders = (str(root / each.run) for each in failures if each.cause == cause)
        print(f"failed: {cause}", *folders, sep="\n  ", file=sys.stderr)
    if len(failures) < len(outcomes):
        print(f"To compare them: rollwright report {shlex.quote(str(root))}")
    if failures:
        raise SystemExit(1)
