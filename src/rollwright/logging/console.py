"""Console sinks: the rows as text, and a progress display."""

import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

from rollwright.logging.logger import Sink

_RETURNS = {"rollout/ep_rew_mean": "return", "rollout/ep_clipped_rew_mean": "clipped return"}
_HEADLINES = (*_RETURNS, "rollout/success_rate", "eval/mean_reward", "eval/mean_clipped_reward")
_SECONDS_BETWEEN_LINES = 2.0


def _pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )


class Console(Sink):
    """Prints every row as one line: `verbose=1`."""

    kind = "stdout"

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        print(_pairs(values), flush=True)


class ProgressBar(Sink):
    """Steps, speed, time left and returns: a live bar in a terminal, plain lines elsewhere."""

    kind = "stdout"

    def open(self, state: Any) -> None:
        import rich.console  # noqa: PLC0415 - slow to import, and most agents show no bar

        self._headlines: dict[str, Any] = {}
        self._ticks: list[tuple[float, int]] = []
        self._line, self._phase, self._printed_at = "", "", -math.inf
        self._bar = None
        console = rich.console.Console()
        if console.is_terminal or console.is_jupyter:
            import rich.progress  # noqa: PLC0415

            columns = (rich.progress.BarColumn(12), "{task.description}")
            self._bar = rich.progress.Progress(*columns, console=console, refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=None)
            self._bar.start()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._headlines |= {key: values[key] for key in _HEADLINES if key in values}

    def in_phase(self, name: str) -> None:
        if name != self._phase:
            if self._line:
                self._print_line()
            self._phase, self._ticks = name, []

    def tick(self, step: int, total: int) -> None:
        now, total = time.monotonic(), max(step, total)  # the last rollout may pass the total
        # Speed is measured from the first tick, which comes after compilation.
        self._ticks[1:] = [(now, step)]
        first_time, first_step = self._ticks[0]
        status = f"{self._phase} {step:,}/{total:,}".lstrip()
        if step > first_step and now > first_time:
            speed = (step - first_step) / (now - first_time)
            left = datetime.timedelta(seconds=round((total - step) / speed))
            status += f"  {speed:,.0f} steps/s  {left} left"
        if self._bar is not None:
            for key in _RETURNS.keys() & self._headlines:
                status += f"  {_RETURNS[key]} {self._headlines[key]:,.1f}"
            self._bar.update(self._task, completed=step, total=total, description=status)
            return
        self._line = f"{status}  {_pairs(self._headlines)}".rstrip()
        if now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print_line()
            self._printed_at = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._line:
            self._print_line()

    def _print_line(self) -> None:
        print(self._line, flush=True)
        self._line = ""
