"""A chain's report: one page, with its pictures and a video beside it."""

import html
import warnings
from pathlib import Path
from typing import Any

from rollwright.errors import RollwrightError, SettingError, spell_checked
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.skills.chain import Chain
from rollwright.skills.reporting import pictures
from rollwright.skills.stages import Edge
from rollwright.storage.atomic import PathLike, replacing, require_own_page
from rollwright.training import video
from rollwright.training.evaluation import Evaluation, evaluate
from rollwright.training.plots.scores import plot_returns

_LONGEST_GAME = 50_000
_BEGINNING = '<!doctype html>\n<meta charset="utf-8">\n<title>Skills in '
_FILES = ("graph.png", "frames.png", "scores.png", "video.mp4")
_STYLE = (
    "body { font-family: sans-serif; max-width: 70em; margin: 2em auto } img { max-width: 100% }"
)


@spell_checked
def report(
    chain: Chain, folder: PathLike, episodes: int = 10, *, video_frames: int = 3000, seed: int = 0
) -> Evaluation:
    """Write a page with a chain's graph, stages, scores, a video, and a picture of each edge.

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
    folder, graph, game = Path(folder), chain._graph, chain._game
    video_frames = checked("video_frames", video_frames, checks.count(0))
    copies = min(checked("episodes", episodes, checks.count()), 32) if game.can_copy else None
    edges = [stage for stage in chain._stages if isinstance(stage, Edge)]
    names = [*_FILES, *(f"edge-{number + 1}.png" for number in range(len(edges)))]
    require_own_page(folder / "report.html", _BEGINNING, (folder / name for name in names))
    scores, chance = (
        evaluate(policy, game.limited(_LONGEST_GAME), episodes, seed=seed, n_envs=copies)
        for policy in (chain, "random")
    )
    pictures.plot_graph(folder / "graph.png", graph, edges)
    pictures.plot_frames(folder / "frames.png", chain._stages)
    marks = {"mean": scores.mean, "random play": chance.mean}
    plot_returns(folder / "scores.png", scores.returns, marks, "Game scores")
    sections = {
        "Graph": _image("graph.png"),
        "Stages": f"<pre>{html.escape(str(chain))}</pre>{_image('frames.png')}",
        "Scores": f"<p>Chain: {scores}.<br>Random play: {chance}.</p>{_image('scores.png')}",
    }
    if video_frames and _filmed(chain, folder / "video.mp4", video_frames, seed):
        sections["Video"] = '<video src="video.mp4" controls></video>'
    for number, edge in enumerate(edges, 1):
        pictures.plot_edge(folder / f"edge-{number}.png", graph, edge)
        sections[f"Edge {number}: {edge.name}"] = _image(f"edge-{number}.png")
    place = html.escape(chain.env_id or "an object environment")
    body = "".join(f"<h2>{html.escape(name)}</h2>\n{part}\n" for name, part in sections.items())
    head = f"{_BEGINNING}{place}</title>\n<style>{_STYLE}</style>"
    with replacing(folder / "report.html") as file:
        file.write(f"{head}\n<h1>Skills in {place}</h1>\n{body}".encode())
    return scores


def _image(name: str) -> str:
    return f'<img src="{name}" alt="{name.removesuffix(".png")}">'


def _filmed(chain: Chain, path: Path, frames: int, seed: int) -> bool:
    """A game that cannot be drawn is no reason to go without the rest."""
    env_kwargs = None if chain.env_id is None else chain.settings.env_kwargs
    options: dict[str, Any] = {"env": chain.env_id or chain._game.env, "env_kwargs": env_kwargs}
    try:
        video.record(chain, path, seed=seed, deterministic=True, max_steps=frames, **options)
    except RollwrightError as error:
        warnings.warn(f"The report has no video. {error}", stacklevel=4)
        return False
    return True
