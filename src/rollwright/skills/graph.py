"""The stages of a discovery, and what they amount to: accepted edges, levels, the next stage.

A saved chain holds the names of these classes and their fields, and of the records within them.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.skills import Lesson
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.learning.lessons import player_of
from rollwright.skills.learning.trials import Trial
from rollwright.skills.options.aims import Aim, Contact, Motion, Subject, Task, aim_of
from rollwright.skills.options.course import Controls, Course, Options, Primitives
from rollwright.skills.scene import ROOT, Scene


@dataclasses.dataclass(frozen=True, eq=False)
class Exploration:
    """Random play with a parent's options, and what it suggests."""

    parent: str
    target: str | None
    """If only one was asked about."""
    hypotheses: list[Hypothesis]
    frames: int

    @property
    def name(self) -> str:
        return f"explore {self.parent}"

    def __str__(self) -> str:
        found = (f"{h.target} (p {h.p_value:.1g}, {h.mode_count} modes)" for h in self.hypotheses)
        return f"{self.name}: {self.frames:,} frames; {', '.join(found) or 'nothing else changed'}"


@dataclasses.dataclass(frozen=True, eq=False)
class Skill:
    """The options by which `parent` moves `target`, and how they did in their trial."""

    parent: str
    """The name of an object, or `"Action"`."""
    target: str
    """The name of an object or a group."""
    modes: Array
    """A row for each mode: the target's step in row, column and attribute.

    Option i is after mode i, unless there is one option that takes a position.
    """
    agent: Any
    """The one agent that runs all of the options."""
    frames: int
    """The steps of the game that training and the trial took."""
    is_accepted: bool
    """Whether the options passed their trial, and so joined the chain."""
    odds_ratio: float
    """Of the target doing what the running option is after, against random choice."""
    p_value: float
    """The chance of so good a trial, if the options were no better than random choice."""


@dataclasses.dataclass(frozen=True, eq=False)
class Edge:
    """Options for a hypothesis. One agent runs them all, and is told which."""

    hypothesis: Hypothesis
    parameter: str | None
    lesson: Lesson
    agent: Any
    training_frames: int
    trial: Trial

    @property
    def name(self) -> str:
        return f"{self.hypothesis.parent} → {self.hypothesis.target}"

    @property
    def frames(self) -> int:
        return self.training_frames + self.trial.frames

    @property
    def is_accepted(self) -> bool:
        return self.trial.is_passed

    @property
    def skill(self) -> Skill:
        """What users see of it."""
        return Skill(
            self.hypothesis.parent,
            self.hypothesis.target,
            self.hypothesis.modes.steps.copy(),
            self.agent,
            self.frames,
            self.is_accepted,
            self.trial.odds_ratio,
            self.trial.p_value,
        )

    def __str__(self) -> str:
        name = self.name.replace("→", "->")  # it is printed, and Windows' code pages have no arrow
        return (
            f"{name}: {self.frames:,} frames; {'accepted' if self.is_accepted else 'rejected'}"
            f", at {self.trial.odds_ratio:.1f} times the odds of random choice "
            f"(p {self.trial.p_value:.1g})"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class TaskPolicy:
    """What chooses among the options of `top`, for the game's reward."""

    top: str
    lesson: Lesson
    agent: Any
    frames: int

    name = "task"

    def __str__(self) -> str:
        return (
            f"task: {self.frames:,} frames; {type(self.agent).__name__} over {self.top}'s options"
        )


Stage = Exploration | Edge | TaskPolicy


class Graph:
    """A tree from the root: each controlled object has the one edge that was accepted for it."""

    def __init__(self, spaces: Spaces, stages: Sequence[Stage]) -> None:
        self.actions: Any = spaces.action.space
        self.scene = Scene.of(spaces.observation.space, self.actions)
        edges = [stage for stage in stages if isinstance(stage, Edge)]
        explorations = [stage for stage in stages if isinstance(stage, Exploration)]
        self.edges = {edge.hypothesis.target: edge for edge in edges if edge.is_accepted}
        self.tried = {(edge.hypothesis.parent, edge.hypothesis.target) for edge in edges}
        self.explored = {each.parent for each in explorations if each.target is None}
        self.hypotheses = [one for each in explorations for one in each.hypotheses]
        tasks = (each for each in stages[::-1] if isinstance(each, TaskPolicy))
        self.task = next((each for each in tasks if each.top == self.top), None)

    def require(self, name: str) -> None:
        """Refuse an object that no edge leads to."""
        if name != ROOT and name not in self.edges:
            self.scene.rows(name)
            raise SettingError(f"Nothing controls {name} yet. Learn an edge to it first.")

    def require_free(self, target: str) -> None:
        """Refuse to replace options that something else has been trained on."""
        users = [name for name, edge in self.edges.items() if edge.hypothesis.parent == target]
        users += ["the task policy"] if self.task is not None and self.task.top == target else []
        if users:
            raise SettingError(
                f"The options of {target} cannot change, since {users[0]} needs them."
            )

    def edge_to(self, target: str) -> Edge:
        """The accepted edge that controls an object."""
        self.require(target)
        if target == ROOT:
            raise SettingError(f"{ROOT} has no options: its actions are the game's.")
        return self.edges[target]

    def choice(self, target: str, goal: Any) -> Any:
        """A mode's index or a position, as an action of the level above `target`."""
        edge = self.edge_to(target)
        if edge.parameter is None:
            count = edge.hypothesis.mode_count
            if checked("goal", goal, checks.count(0)) >= count:
                raise SettingError(f"{target} has {count} options, so goal must be below that.")
            return np.int32(goal)
        if np.shape(goal) != (2,):
            raise SettingError(f"The option of {target} takes a (row, column), got {goal!r}.")
        place = [checked("goal", each, checks.number()) for each in goal]
        scale = edge.hypothesis.scale
        return np.float32((place - scale.centre[:2]) / np.maximum(scale.spread, scale.unit)[:2])

    def depth(self, name: str) -> int:
        return 0 if name == ROOT else 1 + self.depth(self.edges[name].hypothesis.parent)

    @property
    def top(self) -> str:
        """The object that is furthest from the root; of several, the first that was found."""
        if not self.edges:
            raise SettingError("This chain has no options yet. Call resume or learn_edge.")
        return max(self.edges, key=self.depth)

    @property
    def uncontrolled(self) -> list[str]:
        return [name for name in self.scene.names if name not in self.edges]

    def subject(self, name: str) -> Subject | None:
        return None if name == ROOT else self._subject(self.edges[name].hypothesis)

    def _subject(self, hypothesis: Hypothesis) -> Subject:
        return Subject(hypothesis, self.scene, self.subject(hypothesis.parent))

    def controls(self, name: str, *, holds: bool) -> Controls:
        """The options of an object, which run those below them."""
        if name == ROOT:
            return Primitives(self.actions)
        edge = self.edges[name]
        own = self.edge_course(edge.hypothesis, edge.parameter, edge.lesson)
        return Options(own.aim, player_of(edge.agent, samples=False), own.controls, holds=holds)

    def edge_course(self, hypothesis: Hypothesis, parameter: str | None, lesson: Lesson) -> Course:
        aim = aim_of(hypothesis, self._subject(hypothesis), parameter)
        return Course(self.scene, aim, self.controls(hypothesis.parent, holds=bool(lesson.hold)))

    def task_course(self, top: str, lesson: Lesson) -> Course:
        """By default the task holds an option until its contact, and chooses any other afresh."""
        task = Task(self.scene, self.subject(top), whole_groups=lesson.encoder == "attention")
        holds = self.edges[top].hypothesis.is_contact if lesson.hold is None else lesson.hold
        return Course(self.scene, task, self.controls(top, holds=holds))

    def bare_course(self, name: str) -> Course:
        """For a player that needs to see nothing."""
        task = Task(self.scene, None, whole_groups=False)
        return Course(self.scene, task, self.controls(name, holds=False))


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
