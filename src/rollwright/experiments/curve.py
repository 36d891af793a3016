"""A run's learning curve."""

import importlib
import threading

from rollwright.experiments.run_folder import RunFolder
from rollwright.storage.atomic import replacing
from rollwright.training.logs.logger import STEP_KEY
from rollwright.training.logs.tables import read_rows

_LINES = {
    "rollout/ep_rew_mean": ("training: mean of recent episodes", "-"),
    "eval/mean_reward": ("evaluation: deterministic actions", "o--"),
}


def prepare() -> None:
    """Start importing matplotlib, which a second core can do while compiled code trains."""
    threading.Thread(target=importlib.import_module, args=["matplotlib.figure"]).start()


def plot_curve(folder: RunFolder, title: str) -> None:
    """Draw returns against steps into `curve.png`."""
    from matplotlib.figure import Figure  # noqa: PLC0415 - slow to import

    rows = list(read_rows(folder.progress))
    figure = Figure(figsize=(7, 4))
    axes = figure.add_axes((0.12, 0.13, 0.84, 0.78), xlabel="steps", ylabel="return", title=title)
    for key, (label, style) in _LINES.items():
        points = [(int(row[STEP_KEY]), float(row[key])) for row in rows if key in row]
        if points:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.5, markersize=4)
    if axes.lines:
        axes.legend(frameon=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params("x", nbins=6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    with replacing(folder.curve) as file:
        figure.savefig(file, format="png", dpi=110)
