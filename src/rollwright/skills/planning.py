"""Which stage comes next, and how many of the remaining frames it may take."""

from typing import NamedTuple

from rollwright.settings.skills import Lesson
from rollwright.skills.aims import Aim, Contact, Motion
from rollwright.skills.graph import Graph
from rollwright.skills.hypotheses import Hypothesis
from rollwright.skills.scene import ROOT

_EXPLORING, _LEARNING = 0.25, 0.35
_LEAST_STAGE = 2000
_DENSE_FRAMES = 4000  # are plenty for DQN, where every step is rewarded


class Explore(NamedTuple):
    parent: str


def next_step(graph: Graph, left: int, significance: float) -> Hypothesis | Explore | str | None:
    """The oldest proposal, which is nearest to the root; or else exploring; or else the task."""
    if graph.task is not None:
        return None
    for each in graph.hypotheses:
        is_open = each.target not in graph.edges and (each.parent, each.target) not in graph.tried
        if is_open and each.is_proposed(significance) and _LEARNING * left >= _LEAST_STAGE:
            return each
    for name in (ROOT, *graph.edges):
        if name not in graph.explored and graph.uncontrolled and _EXPLORING * left >= _LEAST_STAGE:
            return Explore(name)
    return "task" if graph.edges and left >= _LEAST_STAGE else None


def exploring_frames(left: int) -> int:
    return max(int(_EXPLORING * left), _LEAST_STAGE)


def learning_frames(aim: Aim, lesson: Lesson, left: int) -> int:
    share = max(int(_LEARNING * left), _LEAST_STAGE)
    if isinstance(aim, Contact):
        return share
    is_quick = isinstance(aim, Motion) and lesson.learner in ("auto", "dqn")
    return min(share, _DENSE_FRAMES * (1 if is_quick else 4))


def trial_frames(aim: Aim, learned: int) -> int:
    return max(learned // 5, 1000) if isinstance(aim, Contact) else 1000
