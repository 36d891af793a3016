"""The record of each stage of discovery. A chain is its list of these.

A saved chain holds the names of these classes and their fields, and of the records within them.
"""

import dataclasses
from typing import Any

from rollwright.envs.values import Array
from rollwright.settings.skills import Lesson
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.learning.trials import Trial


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
