"""Pictures of evaluations."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollwright.envs.values import Array
from rollwright.storage.atomic import PathLike
from rollwright.training.plots.canvas import canvas


def plot_returns(path: PathLike, returns: Array, marks: Mapping[str, float], title: str) -> None:
    """A histogram, with a line at each of the `marks`."""
    with canvas(path) as figure:
        axes = figure.add_subplot(xlabel="return", ylabel="share of episodes", title=title)
        shares = np.full(len(returns), 1 / len(returns))
        axes.hist(returns, min(max(len(returns) // 5, 10), 50), weights=shares, color="0.65")
        for index, (name, value) in enumerate(marks.items()):
            axes.axvline(value, color=f"C{index}", linestyle="--", label=f"{name}: {value:.4g}")
        axes.legend(frameon=False)


def plot_matrix(path: PathLike, scores: Array, names: Sequence[str]) -> None:
    """Scores on every task (columns) after every task (rows), shaded within each column."""
    low, high = scores.min(0), scores.max(0)
    shades = np.where(high > low, (scores - low) / np.where(high > low, high - low, 1), 1.0)
    with canvas(path, 3 + 1.1 * len(names), 1.6 + 0.6 * len(scores)) as figure:
        axes = figure.add_subplot(xlabel="mean return on", ylabel="after training on")
        axes.imshow(shades, cmap="Blues", vmin=-0.1, vmax=1.8, aspect="auto")
        slant = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 12 else {}
        axes.set_xticks(range(len(names)), names, **slant)
        axes.set_yticks(range(len(scores)), ["nothing", *names][: len(scores)])
        for (row, column), score in np.ndenumerate(scores):
            text = f"{score:,.0f}" if abs(score) >= 100 else f"{score:z.3f}"
            axes.text(column, row, text, ha="center", va="center")
