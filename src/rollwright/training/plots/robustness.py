"""A picture of a sweep over physics."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollwright.envs.values import Array
from rollwright.storage.atomic import PathLike
from rollwright.training.plots.canvas import canvas


def plot_robustness(
    path: PathLike, factors: Mapping[str, Sequence[float]], scores: Array, bars: Mapping[str, float]
) -> None:
    """A curve for one quantity or a grid for two, and a bar for each summary."""
    (first, across), *others = factors.items()
    with canvas(path, 10, 4) as figure:
        sweep, summary = figure.subplots(1, 2, width_ratios=(3, 2))
        sweep.set(xlabel=f"{first} factor", title="Mean return over the sweep")
        if others:
            ((second, upward),) = others
            low = min(scores.min(), *bars.values())  # so that a trifle does not fill the scale
            sweep.imshow(scores.T, "Blues", vmin=low, origin="lower", aspect="auto", alpha=0.5)
            sweep.set_xticks(range(len(across)), [f"{value:g}" for value in across])
            sweep.set_yticks(range(len(upward)), [f"{value:g}" for value in upward])
            sweep.set_ylabel(f"{second} factor")
            for (column, row), score in np.ndenumerate(scores):
                sweep.text(column, row, f"{score:.4g}", ha="center", va="center", fontsize=8)
        else:
            sweep.plot(across, scores, "o-")
        summary.bar_label(summary.bar(list(bars), list(bars.values()), color="0.6"), fmt="%.4g")
        summary.set_title("Mean return")
