"""Which stage comes next, and how many of the remaining frames it may take."""

import warnings
from typing import NamedTuple

from rollwright.errors import SettingError
from rollwright.settings.skills import Lesson
from rollwright.skills.graph import Graph
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.options.aims import Aim, Contact, Motion
from rollwright.skills.scene import ROOT

_EXPLORING, _LEARNING = 0.25, 0.35
_LEAST_STAGE = 2000
_DENSE_FRAMES = 4000  # are plenty for DQN, where every step is rewarded


class Explore(NamedTuple):
    """Play with a parent's options, to find what it controls."""

    parent: str


class LearnTask(NamedTuple):
    """The last stage."""

    top: str


def _open_steps(graph: Graph, significance: float) -> list[Hypothesis | Explore]:
    """Proposals, of which the oldest is nearest to the root; and then parents to explore."""
    proposals = (
        each
        for each in graph.hypotheses
        if each.is_proposed(significance)
        and each.target not in graph.edges
        and (each.parent, each.target) not in graph.tried
    )
    parents = (name for name in (ROOT, *graph.edges) if name not in graph.explored)
    return [*proposals, *(map(Explore, parents) if graph.uncontrolled else ())]


def next_step(
    graph: Graph, left: int, significance: float
) -> Hypothesis | Explore | LearnTask | None:
    """The first open step that there are frames for; or else the task."""
    if graph.task is not None:
        return None
    steps = _open_steps(graph, significance)
    for step in steps:
        if (_EXPLORING if isinstance(step, Explore) else _LEARNING) * left >= _LEAST_STAGE:
            return step
    if steps:
        names = (f"{each.parent} → {getattr(each, 'target', 'anything')}" for each in steps)
        warnings.warn(f"max_frames leaves too few frames to try {', '.join(names)}.", stacklevel=4)
    return LearnTask(graph.top) if graph.edges and left >= _LEAST_STAGE else None


def require_frames(left: int, stages: float = 1) -> None:
    """Refuse to pass `max_frames` unasked."""
    if left < stages * _LEAST_STAGE:
        raise SettingError(f"Only {max(left, 0):,} frames are left. Raise max_frames.")


def exploring_frames(left: int) -> int:
    require_frames(left)
    return max(int(_EXPLORING * left), _LEAST_STAGE)


def learning_frames(aim: Aim, lesson: Lesson, left: int) -> int:
    require_frames(left, 1.5)  # with its trial
    share = max(int(_LEARNING * left), _LEAST_STAGE)
    if isinstance(aim, Contact):
        return share
    is_quick = isinstance(aim, Motion) and lesson.learner in ("auto", "dqn")
    return min(share, _DENSE_FRAMES * (1 if is_quick else 4))


def trial_frames(aim: Aim, learned: int) -> int:
    return max(learned // 5, 1000) if isinstance(aim, Contact) else 1000
