"""A comparison's pictures."""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rollwright.experiments.reports.comparison import (
    MOST_COMPARED,
    OVERALL,
    Comparison,
    Result,
    printable,
)
from rollwright.experiments.reports.statistics import Estimate, estimate_curve
from rollwright.plots import canvas
from rollwright.settings.schedules import Floats

_WIDTH = 10  # inches
_POINTS = 200
_MOST_ROWS = 20
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933", "#000000"),
)
_GREY = "#bbbbbb"


@contextlib.contextmanager
def _drawing(path: Path, height: float, width: float = _WIDTH) -> Iterator[Any]:
    """Names are text, dollar signs and all. The page shows any letters that the font lacks."""
    plain: Any = dict.fromkeys(
        ("text.parse_math", "text.usetex", "axes.formatter.use_mathtext"), False
    )
    with matplotlib.rc_context(plain), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        with canvas(path, width, height) as figure:
            yield figure


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(printable(name), width, max_lines=2, placeholder=" …")


def _colour(comparison: Comparison, variant: str) -> str:
    place = comparison.variants.index(variant)
    return _COLOURS[place] if place < MOST_COMPARED else _GREY


def draw_curves(path: Path, comparison: Comparison, along: str) -> None:
    """A panel for each environment, along "steps" or "seconds"."""
    count, named = len(comparison.results), comparison.variants[:MOST_COMPARED]
    columns = min(count, 2 if count <= 4 else 3 if count <= 9 else 4)
    rows = math.ceil(count / columns)
    entries: list[tuple[str, str, Any]] = [
        (_wrapped(name, 50), _colour(comparison, name), "-") for name in named
    ]
    if others := len(comparison.variants) - len(named):
        entries.append((f"{others} more", _GREY, "-"))
    if any(_uncounted(result) for result in comparison.everything):
        entries.append(("a run that is not scored", "0.3", ":"))
    height = rows * (4.2, 3.3, 2.5, 2)[columns - 1] + 0.3 * math.ceil(len(entries) / 2) + 0.3
    with _drawing(path, height) as figure:
        for index, (env, results) in enumerate(comparison.results.items()):
            axes = figure.add_subplot(rows, columns, index + 1, xlabel=along)
            axes.set_title(_wrapped(env, 90 // columns), fontsize=11)
            for result in reversed(results):  # the best on top
                _draw_result(axes, result, along, _colour(comparison, result.variant))
            axes.set_xlim(left=0)
            _keep_to_the_runs(axes, results)
            axes.xaxis.set(
                major_formatter=EngFormatter(sep=""),
                major_locator=MaxNLocator(8 - columns, steps=[1, 2, 5, 10]),
            )
            axes.grid(alpha=0.25)
        figure.supylabel(printable(comparison.metric), fontsize=10)
        keys = [Line2D([], [], color=colour, linestyle=style) for _, colour, style in entries]
        legend = figure.legend(
            keys, ["?"] * len(keys), loc="outside lower center", ncols=2, frameon=False
        )
        for text, (name, *_) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(name)  # afterwards, since a legend hides names that start with _


def _keep_to_the_runs(axes: Any, results: Sequence[Result]) -> None:
    """The band of a few runs can be so wide that it would flatten the curves."""
    curves = [run.curve.values for result in results for run in result.group.runs if run.curve]
    if curves and (span := np.ptp(values := np.concatenate(curves))):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - span / 5), min(high, values.max() + span / 5))


def _uncounted(result: Result) -> list[Any]:
    runs = enumerate(result.group.runs)
    return [run.curve for index, run in runs if run.curve and index not in result.counted]


def _draw_result(axes: Any, result: Result, along: str, colour: str) -> None:
    for curve in _uncounted(result):
        _draw_line(axes, getattr(curve, along), curve.values, colour, linestyle=":", linewidth=1)
    lines = [(getattr(curve, along), curve.values) for curve in result.counted.values()]
    if not lines or any(np.isnan(places[0]) for places, _ in lines):
        return
    firsts, lasts = np.transpose([places[[0, -1]] for places, _ in lines])
    if along == "steps":
        grid = np.linspace(min(firsts.max(), lasts.min()), lasts.min(), _POINTS)
    else:  # the same steps take unequal times, so a run keeps its first and last values
        grid = np.linspace(firsts.min(), lasts.max(), _POINTS)
    middle, band = estimate_curve(np.transpose([np.interp(grid, *line) for line in lines]))
    if band is not None:
        axes.fill_between(grid, *band, color=colour, alpha=0.18, linewidth=0)
    for line in lines if band is None and len(lines) > 1 else ():
        _draw_line(axes, *line, colour, linewidth=0.6, alpha=0.5)
    _draw_line(axes, grid, middle, colour, linewidth=1 if colour == _GREY else 1.8)


def _draw_line(axes: Any, places: Floats, values: Floats, colour: str, **style: Any) -> None:
    kept = np.linspace(0, len(places) - 1, min(len(places), _POINTS)).astype(int)
    marker = "o" if places[0] == places[-1] else ""
    axes.plot(places[kept], values[kept], color=colour, marker=marker, **style)


def draw_scores(path: Path, comparison: Comparison) -> None:
    """Each variant's interquartile mean and interval, over a tick for each run."""
    panels: dict[str, list[tuple[str, Estimate, Sequence[float] | Floats]]] = {
        OVERALL: [(name, estimate, ()) for name, estimate in comparison.overall.items()]
    }
    for env, results in comparison.results.items():
        panels[env] = [
            (each.variant, each.estimate, each.scores) for each in results if each.counted
        ]
    panels = {title: rows for title, rows in panels.items() if rows}
    heights = [0.36 * min(len(rows), _MOST_ROWS) + 0.15 for rows in panels.values()]
    with _drawing(path, sum(heights) + 0.6 * len(panels) + 0.3) as figure:
        column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, every) in zip(column, panels.items(), strict=True):
            rows = every[:_MOST_ROWS]
            for place, (name, (value, low, high), scores) in enumerate(rows):
                colour = _colour(comparison, name)
                axes.plot(
                    [low, high],
                    [place] * 2,
                    color=colour,
                    linewidth=11,
                    alpha=0.4,
                    solid_capstyle="butt",
                )
                axes.plot(scores, [place] * len(scores), "|", color="0.25", markersize=6)
                axes.plot(value, place, "o", color=colour)
            axes.set_yticks(range(len(rows)), [_wrapped(row[0], 50) for row in rows], fontsize=9)
            axes.set_ylim(len(rows) - 0.4, -0.6)
            best = f": the best {len(rows)} of {len(every)}" * (len(rows) < len(every))
            axes.set_title(_wrapped(title, 70) + best, fontsize=11, loc="left")
            axes.grid(axis="x", alpha=0.25)
        column[-1].set_xlabel(printable(comparison.metric))


def draw_improvements(path: Path, comparison: Comparison) -> None:
    """The chance that a row's variant beats a column's."""
    paired = {name for pair in comparison.improvements for name in pair}
    names = [name for name in comparison.variants if name in paired]
    cells = np.full((len(names), len(names), 3), np.nan)
    for pair, ((value, low, high), _) in comparison.improvements.items():
        row, column = map(names.index, pair)
        cells[row, column], cells[column, row] = (value, low, high), (1 - value, 1 - high, 1 - low)
    with _drawing(path, 1 + 0.55 * len(names), min(5 + len(names), _WIDTH)) as figure:
        axes = figure.add_subplot(xlabel="chance of a higher score than variant number")
        axes.imshow(cells[..., 0], cmap="RdBu", vmin=-0.45, vmax=1.45, aspect="auto")
        axes.set_xticks(range(len(names)), range(1, len(names) + 1))
        labels = [f"{_wrapped(name, 36)}  [{number}]" for number, name in enumerate(names, 1)]
        axes.set_yticks(range(len(names)), labels, fontsize=9)
        for row, column in np.argwhere(np.isfinite(cells[..., 0])):
            value, low, high = cells[row, column]
            text = f"{value:z.0%}" + f"\n{100 * low:z.0f}–{100 * high:z.0f}" * (not np.isnan(low))
            axes.text(column, row, text, ha="center", va="center", fontsize=9, in_layout=False)
