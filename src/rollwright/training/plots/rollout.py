"""A picture of one environment's rollout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.envs.values import Array
from rollwright.experience.transition import Transition
from rollwright.maths.layout import Layout, Spaces
from rollwright.storage.atomic import PathLike
from rollwright.training.plots.canvas import canvas

_MOST_LINES = 12
_ESTIMATES = ("values", "log_probs", "advantages", "returns")


def plot_rollout(
    path: PathLike, spaces: Spaces, rollout: Transition, samples: Mapping[str, Array], title: str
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
