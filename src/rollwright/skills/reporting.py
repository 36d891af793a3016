"""A chain's report: one page, with its pictures and a video beside it."""

import html
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import RollwrightError, SettingError, spell_checked
from rollwright.evaluation import video
from rollwright.evaluation.collect import collect
from rollwright.evaluation.evaluate import Evaluation, evaluate
from rollwright.plots import canvas, plot_returns
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.skills.chain import Chain
from rollwright.skills.graph import Edge, Graph, Stage
from rollwright.skills.options.pilots import Pilot
from rollwright.skills.scene import ROOT
from rollwright.skills.vision.tracker import Tracker
from rollwright.storage.atomic import PathLike, replacing, require_own_page

_TEXT = {"parse_math": False}  # a name with dollars in it is no formula


def _option_names(graph: Graph, target: str, edge: Edge | None = None) -> list[str]:
    """Each by the step that it is after; or the root's, by number."""
    if target == ROOT:
        return [str(graph.actions.start + index) for index in range(graph.actions.n)]
    edge = edge or graph.edges[target]
    if edge.parameter is not None:
        return [f"to a {edge.parameter}"]
    steps = edge.hypothesis.modes.steps
    shown = steps if steps[:, 2].any() else steps[:, :2]
    return [f"({', '.join(f'{value:z.2g}' for value in step.round(2))})" for step in shown]


def _choice_names(graph: Graph, parent: str) -> list[str]:
    """Of the actions of a level above this parent."""
    triggers = () if parent == ROOT else graph.edges[parent].triggers
    return [*_option_names(graph, parent), *(f"action {each}" for each in triggers)]


def choices_of(chain: Chain, parent: str | None) -> list[str]:
    """What each action of the level above a parent, or else the task's, stands for."""
    graph = chain._graph
    parent = parent or graph.top
    names, count = (
        _choice_names(graph, parent),
        0 if parent == ROOT else len(_option_names(graph, parent)),
    )
    return [
        f"{parent}'s step {name}" if i < count else f"the game's {name}"
        for i, name in enumerate(names)
    ]


def plot_objects(path: PathLike, tracker: Tracker, pictures: Sequence[Any]) -> None:
    """Frames on which the tracker has drawn, with a key to its colours."""
    height, width, _ = pictures[0].shape
    with canvas(path, 12, 12 / len(pictures) * height / width + 0.8) as figure:
        for axes, picture in zip(
            figure.subplots(1, len(pictures), squeeze=False)[0], pictures, strict=True
        ):
            axes.imshow(picture)
            axes.set_axis_off()
        keys = [
            figure.axes[0].plot([], [], "s", color=np.divide(ink, 255), label=name)[0]
            for name, ink in tracker.inks().items()
        ]
        figure.legend(
            handles=keys, loc="outside lower center", ncols=min(len(keys), 8), frameon=False
        )


def plot_graph(path: PathLike, graph: Graph, edges: Sequence[Edge]) -> None:
    """Accepted edges are solid. Rejected ones are dashed, and end in grey."""
    columns: dict[str, int] = {name: graph.depth(name) for name in (ROOT, *graph.edges)}
    for edge in edges:
        columns.setdefault(edge.hypothesis.target, columns[edge.hypothesis.parent] + 1)
    order = list(columns.values())
    places = {name: (x, -order[:i].count(x)) for i, (name, x) in enumerate(columns.items())}
    width, height = max(order) + 1, max(map(order.count, order))
    with canvas(path, 2.4 * width, 0.4 + height) as figure:
        axes = figure.add_subplot(xlim=(-0.4, width - 0.6), ylim=(0.5 - height, 0.5))
        axes.set_axis_off()
        for name, place in places.items():
            is_controlled = name == ROOT or name in graph.edges
            box = {
                "boxstyle": "round,pad=0.5",
                "fc": "#cfe3f5" if is_controlled else "0.92",
                "ec": "0.4",
            }
            axes.text(*place, name, ha="center", va="center", bbox=box, **_TEXT)
        for edge in edges:
            start, end = places[edge.hypothesis.parent], places[edge.hypothesis.target]
            arrow = {
                "arrowstyle": "->",
                "shrinkA": 36,
                "shrinkB": 36,
                "ls": "-" if edge.is_accepted else "--",
            }
            axes.annotate("", end, start, arrowprops=arrow)
            count = len(_option_names(graph, edge.hypothesis.target, edge))
            label = f"{count} option{'s' * (count > 1)}" if edge.is_accepted else "rejected"
            axes.text(*(np.add(start, end) / 2 + (0, 0.08)), label, ha="center", fontsize=9)


def plot_edge(path: PathLike, graph: Graph, edge: Edge) -> None:
    """A segmented track, the modes, and what the options did in their trial."""
    with canvas(path, 12, 6.5) as figure:
        panels = figure.subplot_mosaic([["track"] * 3, ["modes", "rates", "actions"]])
        figure.suptitle(str(edge), **_TEXT)
        _track(panels["track"], edge)
        _modes(panels["modes"], edge)
        names = _option_names(graph, edge.hypothesis.target, edge)
        _rates(panels["rates"], edge, names)
        _actions(panels["actions"], edge, names, _choice_names(graph, edge.hypothesis.parent))


def _track(axes: Any, edge: Edge) -> None:
    track, changepoints = edge.hypothesis.evidence[:2]
    axes.vlines(changepoints, 0, 1, "0.7", transform=axes.get_xaxis_transform(), linewidth=0.7)
    axes.plot(track, label=["row", "column", "attribute"])
    axes.set(xlabel="frame", title="a track under random play, with its changepoints")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _modes(axes: Any, edge: Edge) -> None:
    hypothesis = edge.hypothesis
    *_, velocities, offsets, in_mode = hypothesis.evidence
    modes, points = hypothesis.modes, offsets if hypothesis.is_contact else velocities
    jitter = np.random.default_rng(0).normal(0, 0.04 * hypothesis.scale.unit[0], (len(points), 2))
    rows, columns = (points[:, :2] + jitter).T
    nearest = np.abs(velocities[:, None] - modes.steps).sum(2).argmin(1)
    axes.scatter(columns[~in_mode], rows[~in_mode], 12, "0.75")
    axes.scatter(columns[in_mode], rows[in_mode], 12, [f"C{i % 10}" for i in nearest[in_mode]])
    what = "offset from the parent" if hypothesis.is_contact else "segment's velocity"
    limit = (
        3 * hypothesis.reach if hypothesis.is_contact else 1.5 * np.abs(modes.steps[:, :2]).max()
    )
    axes.set(xlabel="column", ylabel="row", title=f"modes, by {what}")
    if limit:
        axes.set(xlim=(-limit, limit), ylim=(limit, -limit))


def _rates(axes: Any, edge: Edge, names: list[str]) -> None:
    places, trial = np.arange(len(names)), edge.trial
    rates = {
        "while it runs": trial.active_rates,
        "overall": trial.overall_rates,
        "random choice": trial.random_rates,
    }
    for index, (label, values) in enumerate(rates.items()):
        axes.bar(
            places + 0.27 * (index - 1), values, 0.27, label=label, color=str(0.2 + 0.3 * index)
        )
    axes.set_xticks(places, names)
    for index, tick in enumerate(axes.get_xticklabels()):
        tick.set_color(f"C{index % 10}")
    axes.set(
        xlabel="option", title="share of frames that reward it", ylim=(0, 1.4 * axes.get_ylim()[1])
    )
    axes.legend(frameon=False, fontsize=8)


def _actions(axes: Any, edge: Edge, names: list[str], below: list[str]) -> None:
    shares = edge.trial.action_frequencies
    if not shares.size:  # the level's actions are parameters
        axes.set_axis_off()
        return
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    axes.set_xticks(range(len(below)), below)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="action of its level", ylabel="option", title="action frequencies")
    for (row, column), share in np.ndenumerate(shares):
        axes.text(column, row, f"{share:.0%}", ha="center", va="center")


def plot_frames(path: PathLike, stages: Sequence[Stage]) -> None:
    with canvas(path, 7, 0.9 + 0.35 * len(stages)) as figure:
        axes = figure.add_subplot(xlabel="frames", ylim=(len(stages) - 0.5, -0.5))
        bars = axes.barh(range(len(stages)), [stage.frames for stage in stages], color="0.65")
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_yticks(range(len(stages)), [stage.name for stage in stages], **_TEXT)
        axes.margins(x=0.12)


_LONGEST_GAME = 50_000
_BEGINNING = '<!doctype html>\n<meta charset="utf-8">\n<title>Skills in '
_FILES = ("graph.png", "frames.png", "scores.png", "objects.png", "video.mp4")
_SHOWN, _SHOWN_FROM = 4, 400  # frames with their objects, and the steps that they are spread over
_STYLE = (
    "body { font-family: sans-serif; max-width: 70em; margin: 2em auto } img { max-width: 100% }"
)


@spell_checked
def report(
    chain: Chain, folder: PathLike, episodes: int = 10, *, video_frames: int = 3000, seed: int = 0
) -> Evaluation:
    """Write a page with a chain's graph, stages, scores, a video, and a picture of each edge.

    If it plays from pixels, the objects that it tracks are drawn on some frames and on the video.

    The games that it plays teach the chain nothing, and are not among its `frames_used`.

    Args:
        chain: One with at least one edge, and with its environment.
        folder: Where `report.html` and its pictures go.
        episodes: How many games to score. Each is cut at 50,000 frames.
        video_frames: The length of the video, or 0 for none.
        seed: Seeds those games.

    Returns:
        The scores of the games.
    """
    if not isinstance(chain, Chain):
        raise SettingError(f"chain must be a rw.skills.Chain, got {chain!r:.60}.")
    folder, graph, game = Path(folder), chain._graph, chain._raw_game
    video_frames = checked("video_frames", video_frames, checks.count(0))
    copies = min(checked("episodes", episodes, checks.count()), 32) if game.can_copy else None
    edges = [stage for stage in chain._stages if isinstance(stage, Edge)]
    names = [*_FILES, *(f"edge-{number + 1}.png" for number in range(len(edges)))]
    require_own_page(folder / "report.html", _BEGINNING, (folder / name for name in names))
    scores, chance = (
        evaluate(policy, game.limited(_LONGEST_GAME), episodes, seed=seed, n_envs=copies)
        for policy in (chain, "random")
    )
    plot_graph(folder / "graph.png", graph, edges)
    plot_frames(folder / "frames.png", chain._stages)
    marks = {"mean": scores.mean, "random play": chance.mean}
    plot_returns(folder / "scores.png", scores.returns, marks, "Game scores")
    sections = {
        "Graph": _image("graph.png"),
        "Stages": f"<pre>{html.escape(str(chain))}</pre>{_image('frames.png')}",
        "Scores": f"<p>Chain: {scores}.<br>Random play: {chance}.</p>{_image('scores.png')}",
    }
    if graph.tracker is not None:
        played = collect(*_drawn(chain, graph.tracker), steps=_SHOWN_FROM, seed=seed, frames=True)
        assert played.frames is not None
        shown = list(played.frames[_SHOWN_FROM // _SHOWN - 1 :: _SHOWN_FROM // _SHOWN])
        plot_objects(folder / "objects.png", graph.tracker, shown)
        sections = {"Objects": _image("objects.png"), **sections}
    if video_frames and _filmed(chain, folder / "video.mp4", video_frames, seed):
        sections["Video"] = '<video src="video.mp4" controls></video>'
    for number, edge in enumerate(edges, 1):
        plot_edge(folder / f"edge-{number}.png", graph, edge)
        sections[f"Edge {number}: {edge.name}"] = _image(f"edge-{number}.png")
    place = html.escape(chain.env_id or "an environment")
    body = "".join(f"<h2>{html.escape(name)}</h2>\n{part}\n" for name, part in sections.items())
    head = f"{_BEGINNING}{place}</title>\n<style>{_STYLE}</style>"
    with replacing(folder / "report.html") as file:
        file.write(f"{head}\n<h1>Skills in {place}</h1>\n{body}".encode())
    return scores


def _image(name: str) -> str:
    return f'<img src="{name}" alt="{name.removesuffix(".png")}">'


def _drawn(chain: Chain, tracker: Tracker) -> tuple[Pilot, Any]:
    """The chain's policy on objects, and its game with those drawn on the frames."""
    game = chain._raw_game.through(tracker, draw=True)
    return Pilot(*chain._top_player(), game.spaces, chain.settings.seed), game.env


def _filmed(chain: Chain, path: Path, frames: int, seed: int) -> bool:
    """A game that cannot be drawn is no reason to go without the rest."""
    env_kwargs = None if chain.env_id is None else chain.settings.env_kwargs
    policy: Any = chain
    options: dict[str, Any] = {"env": chain.env_id or chain._raw_game.env, "env_kwargs": env_kwargs}
    if chain.tracker is not None:
        policy, env = _drawn(chain, chain.tracker)
        options = {"env": env}
    try:
        video.record(policy, path, seed=seed, deterministic=True, max_steps=frames, **options)
    except RollwrightError as error:
        warnings.warn(f"The report has no video. {error}", stacklevel=4)
        return False
    return True
