"""The record of each stage of discovery. A chain is its list of these."""

import dataclasses
from typing import Any

from rollwright.settings.skills import Lesson
from rollwright.skills.hypotheses import Hypothesis
from rollwright.skills.trials import Trial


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
        found = (
            f"{h.target} (p {h.p_value:.1g}, {len(h.modes.sizes)} modes)" for h in self.hypotheses
        )
        return f"{self.name}: {self.frames:,} frames; {', '.join(found) or 'nothing else changed'}"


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

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.frames:,} frames; {'accepted' if self.is_accepted else 'rejected'}"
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
