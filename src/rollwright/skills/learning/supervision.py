"""What goes on beside a level's training: its log, its checkpoints, and a warm start."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollwright.callbacks import BaseCallback, PeriodicCallback
from rollwright.sinks import CSV
from rollwright.skills.options.aims import Task
from rollwright.skills.options.course import Course
from rollwright.storage.checkpoint import Checkpoint

_ROWS, _CHECKPOINTS = 50, 10  # in a stage
_LEAST_ROW, _LEAST_CHECKPOINT = 200, 1000  # frames
_GAMES = 10


class Unfinished(NamedTuple):
    """A level's agent, in the middle of its training."""

    stage: str
    """All that decides that training."""
    frames: int
    """Taken so far."""
    agent: Checkpoint

    @classmethod
    def of(cls, stage: str, frames: int, agent: Checkpoint) -> "Unfinished":
        return cls(stage, frames, agent._replace(shards=[*agent.shards]))


class Supervisor(NamedTuple):
    """By default it does nothing."""

    begun: Unfinished | None = None
    keep: Callable[[Any], None] | None = None
    """Saves the agent as it is."""
    log: Path | None = None
    start_from: Any = None

    def warm_start(self, agent: Any) -> None:
        if self.start_from is not None:
            agent.set_parameters(self.start_from.get_parameters())

    def of_steps(self, course: Course, total: int) -> tuple[list[Any], dict[str, Any]]:
        """An agent's callbacks, and its other arguments of `learn`."""
        callbacks: list[Any] = []
        if self.keep is not None:
            callbacks.append(_Keeper(self.keep, max(total // _CHECKPOINTS, _LEAST_CHECKPOINT)))
        if self.log is None:
            return callbacks, {"log_interval": None, "sinks": []}
        every = max(total // _ROWS, _LEAST_ROW)
        return [*callbacks, _Tally(course, every)], {"log_every": every, "sinks": [CSV(self.log)]}

    @contextlib.contextmanager
    def of_generations(self) -> Iterator[Callable[[Any], None]]:
        """A callback for CMA-ES."""
        sinks = [] if self.log is None else [CSV(self.log)]

        def callback(agent: Any) -> None:
            frames = agent.num_timesteps
            for sink in sinks:
                sink.write(
                    frames, {"time/total_timesteps": frames, "train/fitness": agent.fitnesses[-1]}
                )
                sink.tick(frames, frames)
            if self.keep is not None:
                self.keep(agent)

        with contextlib.ExitStack() as stack:
            for sink in sinks:
                sink.open(None)
                stack.callback(sink.close)
            yield callback


class _Keeper(PeriodicCallback):
    def __init__(self, keep: Callable[[Any], None], every: int) -> None:
        super().__init__(every)
        self._keep, self._is_wanted = keep, False

    def _on_period(self) -> None:
        self._is_wanted = True

    def on_settled(self) -> None:
        if self._is_wanted:
            self._is_wanted = False
            self._keep(self.model)

    def on_interrupt(self) -> None:
        self._keep(self.model)


class _Tally(BaseCallback):
    """Logs each option's reward rate and action frequencies; or for the task, the latest scores."""

    def __init__(self, course: Course, every: int) -> None:
        super().__init__()
        self._every, self._is_task = every, isinstance(course.aim, Task)
        self._choices = int(getattr(course.controls.space, "n", 0))
        self._rows: list[tuple[int, bool, Any]] = []

    def _on_step(self) -> bool:
        for info, action in zip(self.locals["infos"], self.locals["actions"], strict=True):
            option = 0 if self._is_task else int(info["option"])
            self._rows.append((option, not self._is_task and bool(info["met"][option]), action))
        if self.num_timesteps % self._every < self.model.n_envs:
            self._record(*map(np.array, zip(*self._rows, strict=True)))
            self._rows = []
        return True

    def _record(self, options: Any, rewarded: Any, actions: Any) -> None:
        record = self.logger.record
        for option in np.unique(options):
            name, is_own = "task" if self._is_task else f"option_{option}", options == option
            if not self._is_task:
                record(f"{name}/reward_rate", rewarded[is_own].mean())
            for choice in range(self._choices):
                record(f"{name}/action_{choice}", (actions[is_own] == choice).mean())
        if self._is_task and (
            scores := [each["r"] for each in self.model.ep_info_buffer][-_GAMES:]
        ):
            for summary in (np.median, np.mean, np.max):
                record(f"task/{summary.__name__}_score", summary(scores))
