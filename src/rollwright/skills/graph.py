"""The stages of a discovery, and what they amount to: accepted edges, and their levels.

A saved chain holds the names of these classes and their fields, and of the records within them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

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
from rollwright.skills.options.aims import Motion, Place, Subject, Task
from rollwright.skills.options.contact import Contact
from rollwright.skills.options.course import Controls, Course, Options, Primitives
from rollwright.skills.scene import ROOT, Scene
from rollwright.skills.vision.screen import is_image
from rollwright.skills.vision.tracker import Tracker


@dataclasses.dataclass(frozen=True, eq=False)
class Sight:
    """What watching random play found in a game's frames."""

    tracker: Tracker
    frames: int

    name = "watch"

    def __str__(self) -> str:
        return f"{self.name}: {self.frames:,} frames; {self.tracker}"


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
    def triggers(self) -> tuple[int, ...]:
        """The game's actions that the level above can choose besides these options."""
        return () if self.parameter else tuple(self.hypothesis.response.triggers.tolist())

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


Stage = Sight | Exploration | Edge | TaskPolicy


class Graph:
    """A tree from the root: each controlled object has the one edge that was accepted for it."""

    def __init__(self, spaces: Spaces, stages: Sequence[Stage]) -> None:
        self.actions: Any = spaces.action.space
        self.tracker = next((each.tracker for each in stages if isinstance(each, Sight)), None)
        self.is_blind = self.tracker is None and is_image(spaces.observation.space)
        objects = (
            spaces.observation.space if self.tracker is None else self.tracker.observation_space
        )
        self.scene = Scene((), ()) if self.is_blind else Scene.of(objects, self.actions)
        edges = [stage for stage in stages if isinstance(stage, Edge)]
        explorations = [stage for stage in stages if isinstance(stage, Exploration)]
        self.edges = {edge.hypothesis.target: edge for edge in edges if edge.is_accepted}
        self.tried = {(edge.hypothesis.parent, edge.hypothesis.target) for edge in edges}
        self.explored = {each.parent for each in explorations if each.target is None}
        self.hypotheses = [one for each in explorations for one in each.hypotheses]
        self.task: TaskPolicy | None = None
        for index, stage in enumerate(stages):
            if isinstance(stage, TaskPolicy):
                is_latest = not any(each in stages[index:] for each in self.edges.values())
                self.task = stage if stage.top == self.top or is_latest else self.task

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
        """The object that is furthest from the root; of several, the first that was found.

        A lone option beyond a contact would only take away the task's choice among contacts.
        """
        if not self.edges:
            raise SettingError("This chain has no options yet. Call resume or learn_edge.")

        def is_lone(edge: Edge) -> bool:
            before = self.edges.get(edge.hypothesis.parent)
            has_choice = edge.parameter is not None or edge.hypothesis.mode_count > 1
            return not has_choice and before is not None and before.hypothesis.is_contact

        return max((name for name, edge in self.edges.items() if not is_lone(edge)), key=self.depth)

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
        player = player_of(edge.agent, samples=False)
        return Options(own.aim, player, own.controls, edge.triggers, holds=holds)

    def edge_course(self, hypothesis: Hypothesis, parameter: str | None, lesson: Lesson) -> Course:
        subject, kind = self._subject(hypothesis), Contact if hypothesis.is_contact else Motion
        aim = kind(hypothesis, subject) if parameter is None else Place(subject)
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
