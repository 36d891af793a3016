"""Which stage comes next, and how many of the frames that are left it may take."""

import warnings
from typing import NamedTuple

from rollwright.errors import SettingError
from rollwright.settings.skills import Lesson
from rollwright.skills.graph import Graph
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.options.aims import Aim, Motion
from rollwright.skills.options.contact import Contact
from rollwright.skills.scene import ROOT

_LEAST_STAGE = 2000
_DENSE_FRAMES = 4000  # are plenty for DQN, where every step is rewarded
_FRAMES_TO_AIM = 30_000  # with fewer, options miss so often that no task policy makes up for it
_CONTACT_TRIAL = 2400


class Watch(NamedTuple):
    """Find the objects in the game's frames."""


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
) -> Watch | Hypothesis | Explore | LearnTask | None:
    """The first open step that there are frames for; or else the task."""
    if graph.is_blind:
        return Watch()
    if graph.task is not None:
        return None
    steps = _open_steps(graph, significance)
    for step in steps:
        if _share(graph, step.parent, learns=isinstance(step, Hypothesis)) * left >= _LEAST_STAGE:
            return step
    if steps:
        names = (f"{each.parent} → {getattr(each, 'target', 'anything')}" for each in steps)
        warnings.warn(f"max_frames leaves too few frames to try {', '.join(names)}.", stacklevel=6)
    return LearnTask(graph.top) if graph.edges and left >= _LEAST_STAGE else None


def _share(graph: Graph, parent: str, *, learns: bool) -> float:
    """Options that wait for a contact give the level above few choices, so little comes of it."""
    if _waits(graph, parent):
        return 0.2 if learns else 0.15
    return 0.6 if learns else 0.25


def _waits(graph: Graph, parent: str) -> bool:
    return parent != ROOT and graph.edges[parent].hypothesis.is_contact


def require_frames(left: int, stages: float = 1) -> None:
    """Refuse to pass `max_frames` unasked."""
    if left < stages * _LEAST_STAGE:
        raise SettingError(f"Only {max(left, 0):,} frames are left. Raise max_frames.")


def exploring_frames(graph: Graph, parent: str, left: int) -> int:
    require_frames(left)
    return max(int(_share(graph, parent, learns=False) * left), _LEAST_STAGE)


def learning_frames(graph: Graph, parent: str, aim: Aim, lesson: Lesson, left: int) -> int:
    require_frames(left, 1.5)  # with its trial
    share = max(int(_share(graph, parent, learns=True) * left), _LEAST_STAGE)
    if isinstance(aim, Contact):
        if not _waits(graph, parent):
            share = max(share, min(_FRAMES_TO_AIM, left - _CONTACT_TRIAL - _LEAST_STAGE))
        return min(share, max(share // 2, 50_000))
    is_quick = isinstance(aim, Motion) and lesson.learner in ("auto", "dqn")
    return min(share, _DENSE_FRAMES * (1 if is_quick else 4))


def trial_frames(aim: Aim, left: int) -> list[int]:
    """Of each round. Only the first may pass what is left, and no more are used than it takes."""
    frames = min(_CONTACT_TRIAL if isinstance(aim, Contact) else 1000, max(left, 1000))
    return [frames] * min(max(left // 3 // frames, 1), 4)
