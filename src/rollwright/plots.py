"""Pictures of scores, rollouts and robustness, in one style."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError, unknown
from rollwright.maths.layout import Layout, Spaces
from rollwright.storage.atomic import PathLike, replacing

if TYPE_CHECKING:
    from rollwright.transition import Transition

_FORMATS = ("png", "pdf", "svg", "jpg")


@contextlib.contextmanager
def canvas(path: PathLike, width: float = 7, height: float = 4, dpi: int = 110) -> Iterator[Any]:
    """A matplotlib figure of this many inches. The path's suffix chooses the format."""
    from matplotlib.figure import Figure  # noqa: PLC0415

    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise SettingError(f"Cannot draw {path}. {unknown('picture format', kind, _FORMATS)}")
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with replacing(Path(path)) as file:
        figure.savefig(file, format=kind, dpi=dpi)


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


_MOST_LINES = 12
_ESTIMATES = ("values", "log_probs", "advantages", "returns")


def plot_rollout(
    path: PathLike, spaces: Spaces, rollout: "Transition", samples: Mapping[str, Array], title: str
) -> None:
    """One panel for each quantity, with a grey line wherever an episode ends."""
    panels = {
        "observations": _lines(spaces.observation, rollout.observation),
        "actions": _lines(spaces.action, rollout.action),
        "rewards": {"": rollout.reward[:, 0]},
        **{name: {"": samples[name][:, 0]} for name in _ESTIMATES if name in samples},
    }
    ends = np.flatnonzero(rollout.ended[:, 0]) + 0.5
    with canvas(path, 10, 1.5 * len(panels), dpi=100) as figure:
        column = figure.subplots(len(panels), sharex=True)
        for axes, (name, lines) in zip(column, panels.items(), strict=True):
            _draw_panel(axes, name, lines, ends)
        column[0].set_title(title)
        column[-1].set_xlabel("step in the rollout")


def _draw_panel(axes: Any, name: str, lines: Mapping[str, Any], ends: Array) -> None:
    for label, values in list(lines.items())[:_MOST_LINES]:
        axes.plot(values, label=label, linewidth=1, drawstyle="steps-mid")
    axes.vlines(ends, 0, 1, "0.8", linewidth=0.8, transform=axes.get_xaxis_transform(), zorder=0)
    shown = f"\n({_MOST_LINES} of {len(lines)})" if len(lines) > _MOST_LINES else ""
    axes.set_ylabel(name + shown)
    axes.margins(x=0.005)
    if len(lines) > 1:
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "ncols": 1 + (len(lines) > 6)}
        axes.legend(fontsize=7, frameon=False, **place)


def _lines(layout: Layout, value: Any) -> dict[str, Any]:
    """Each element of the first environment's value; of an image, its mean."""
    lines = {}
    for leaf, array in layout.pairs(value):
        name, flat = ".".join(map(str, leaf.path)), array[:, 0].reshape(len(array), -1)
        if leaf.is_image:
            lines[f"{name} mean"] = flat.mean(1)
        else:
            lines |= {f"{name}[{index}]": flat[:, index] for index in range(leaf.size)}
    return lines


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
