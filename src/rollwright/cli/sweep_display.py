"""How far many runs have come: a live bar in a terminal, and plain lines elsewhere."""

import time
from typing import Self

import rich.console
import rich.progress

from rollwright.experiments.sweeps.dispatcher import Dispatcher, Outcome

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
