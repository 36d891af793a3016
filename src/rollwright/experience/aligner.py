"""Whole rows from environments that sometimes spend a step on a reset."""

import collections
from typing import Any, NamedTuple

import jax
import numpy as np

from rollwright.envs.host.base import Seen, Stepped
from rollwright.experience.host_collector import Step
from rollwright.experience.transition import Transition


class _Queued(NamedTuple):
    """One environment's part of a step."""

    step: Step
    env: int
    is_cut: bool = False
    """Whether something other than its successor follows it in its column."""

    @property
    def is_last(self) -> bool:
        return self.is_cut or bool(self.step.transition.ended[self.env])


class Aligner:
    """Queues each environment's real transitions in a column, until every column has one.

    Environments that reset less often run ahead. Once there are enough transitions for all the
    rows that are wanted, long columns give their last ones to short ones, so that none is lost.
    Where an episode leaves its column it is truncated, and so its value is bootstrapped.
    """

    def __init__(self, n_envs: int) -> None:
        self._columns = [collections.deque[_Queued]() for _ in range(n_envs)]
        self.clear()

    def clear(self) -> None:
        """Drop what is queued."""
        for column in self._columns:
            column.clear()
        self._ready = 0
        """Rows that are already shared out."""
        self._are_closed = [True] * len(self._columns)

    def add(self, step: Step) -> None:
        """Queue a step for the environments that really took it."""
        assert step.stepped.idle is not None
        for env in np.flatnonzero(~step.stepped.idle).tolist():
            self._columns[env].append(_Queued(step, env))

    def pop(self, wanted: int) -> tuple[Step, Transition] | None:
        """The first of the `wanted` rows, if it is there: as it happened, and as it is stored."""
        columns = self._columns
        if not any(columns):
            return None
        if not self._ready and sum(map(len, columns)) >= wanted * len(columns):
            self._share_out(wanted)
        if self._ready:
            self._ready -= 1
        elif not all(len(column) > 1 or (column and column[0].is_last) for column in columns):
            return None  # a column keeps its newest back, which may yet have to be cut
        parts = [column.popleft() for column in columns]
        self._are_closed = [part.is_last for part in parts]
        row = _joined(parts)
        are_cut = [part.is_cut for part in parts] & ~row.stepped.terminated
        return row, row.transition._replace(truncated=row.transition.truncated | are_cut)

    def _share_out(self, rows: int) -> None:
        """Bring each column to this length. The transitions left over stay in their own."""
        if not all(map(any, zip(self._columns, self._are_closed, strict=True))):
            return
        left_over = sum(map(len, self._columns)) - rows * len(self._columns)
        moving: collections.deque[_Queued] = collections.deque()
        for column in self._columns:
            staying = [column.pop() for _ in range(min(len(column) - rows, left_over))]
            left_over -= len(staying)
            if leaving := [column.pop() for _ in range(len(column) - rows)]:
                moving += reversed(leaving)
                _cut(moving)
                _cut(column)
            column.extend(reversed(staying))
        for column in self._columns:
            if len(column) < rows:
                _cut(column)
                column.extend([moving.popleft() for _ in range(rows - len(column))])
                _cut(column)
        self._ready = rows


def _cut(column: collections.deque[_Queued]) -> None:
    if column:
        column[-1] = column[-1]._replace(is_cut=True)


def _joined(parts: list[_Queued]) -> Step:
    def picked(*batches: Any) -> Any:
        return np.array([batch[part.env] for part, batch in zip(parts, batches, strict=True)])

    trees = [(part.step.transition, part.step.stepped.seen.observation) for part in parts]
    row, observation = jax.tree.map(picked, *trees)
    infos = [step.stepped.infos[env] for step, env, _ in parts]
    episodes = [each for step, env, _ in parts for each in step.episodes if each.env == env]
    outcome = (row.next_observation, row.reward, row.terminated, row.truncated)
    return Step(row, Stepped(*outcome, infos, Seen(observation, None)), episodes)
