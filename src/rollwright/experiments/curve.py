"""The learning curve of a run folder."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from rollwright.compilation.interpreter import on_roomy_stack
from rollwright.experiments.run_folder import RunFolder
from rollwright.logging.logger import PRETRAINING_KEY, STEP_KEY
from rollwright.logging.tables import read_rows
from rollwright.storage.atomic import replacing

_LINES = {
    "rollout/ep_rew_mean": ("training: recent episodes", "C0-"),
    "eval/mean_reward": ("evaluation", "C1o--"),
    "rollout/ep_clipped_rew_mean": ("training: recent episodes, clipped rewards", "C2-"),
    "eval/mean_clipped_reward": ("evaluation, clipped rewards", "C3o--"),
}


def plot_curve(folder: RunFolder, title: str) -> None:
    """Draw returns against steps into `curve.png`."""
    from matplotlib.figure import Figure  # noqa: PLC0415 - slow to import

    rows = list(read_rows(folder.progress))
    figure = Figure(figsize=(7, 4))
    panels = {
        "gradient steps offline": (PRETRAINING_KEY, [r for r in rows if PRETRAINING_KEY in r]),
        "steps": (STEP_KEY, [row for row in rows if PRETRAINING_KEY not in row]),
    }
    shown = [name for name, (_, own) in panels.items() if any(r.keys() & _LINES for r in own)]
    margins = {"left": 0.12, "right": 0.95, "bottom": 0.13, "top": 0.91, "wspace": 0.12}
    row = figure.subplots(1, len(shown) or 1, sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, name in zip(row, shown or ["steps"], strict=True):
        axes.set_xlabel(name)
        axes.locator_params("x", nbins=6 // len(row))
        _draw(axes, *panels[name])
    row[0].set_ylabel("return")
    if row[-1].lines:
        row[-1].legend(frameon=False)
    figure.suptitle(title)
    with replacing(folder.curve) as file:
        figure.savefig(file, format="png", dpi=110)


def _draw(axes: Any, along: str, rows: list[dict[str, str]]) -> None:
    for key, (label, style) in _LINES.items():
        points = [(int(row[along]), float(row[key])) for row in rows if key in row]
        if points:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.5, markersize=4)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


# matplotlib takes half a second to import, most of which can pass while Python waits for XLA.

_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_SECONDS_TO_LOWER = 0.06  # the least for a program that trains
_SECONDS_IN_A_TURN = 3e-4  # with Python's 5 ms, the run would crawl to its next call of XLA


def _import_matplotlib() -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SECONDS_IN_A_TURN)
    try:
        for name in ("matplotlib.figure", "matplotlib.backends.backend_agg"):
            on_roomy_stack(importlib.import_module, name)
    finally:
        sys.setswitchinterval(usual)


_not_begun = [threading.Thread(target=_import_matplotlib)]


@contextlib.contextmanager
def preparing_to_draw() -> Iterator[None]:
    """Import in a thread, from the time that XLA is given the program that trains.

    Any sooner, the import would only take turns with tracing.
    """

    def listen(event: str, duration_secs: float, **details: object) -> None:
        if event == _LOWERED and duration_secs > _SECONDS_TO_LOWER:
            with contextlib.suppress(IndexError):  # once in a process
                _not_begun.pop().start()

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
