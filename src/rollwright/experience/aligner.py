"""Whole rows from environments that sometimes spend a step on a reset."""

import collections
from collections.abc import Sequence
from operator import getitem
from typing import Any, NamedTuple

import jax
import numpy as np

from rollwright.envs.host.base import Info, Seen, Stepped
from rollwright.experience.host_collector import Step
from rollwright.experience.transition import Transition


class _Queued(NamedTuple):
    """One environment's part of a step."""

    step: Step
    env: int
    is_last: bool
    """Whether its episode ends here, or leaves the column."""


class _Infos(Sequence[Info]):
    """Read on demand, since only callbacks want them."""

    def __init__(self, parts: Sequence[_Queued]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        step, env, _ = self._parts[index]
        return step.stepped.infos[env]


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
        flags = zip(step.stepped.idle.tolist(), step.transition.ended.tolist(), strict=True)
        for env, (is_idle, has_ended) in enumerate(flags):
            if not is_idle:
                self._columns[env].append(_Queued(step, env, has_ended))

    def pop(self, wanted: int) -> tuple[Step, Transition] | None:
        """The first of the `wanted` rows, if it is there: as it happened, and as it is stored."""
        columns = self._columns
        if not self._ready and sum(map(len, columns)) >= wanted * len(columns):
            self._share_out(wanted)
        if self._ready:
            self._ready -= 1
        elif not all(columns) or any(len(c) == 1 and not c[0].is_last for c in columns):
            return None  # a column keeps its newest back, which may yet have to be cut
        parts = [column.popleft() for column in columns]
        self._are_closed = [part.is_last for part in parts]
        row = _joined(parts)
        are_cut = self._are_closed & ~row.stepped.terminated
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
        column[-1] = column[-1]._replace(is_last=True)


def _joined(parts: list[_Queued]) -> Step:
    envs = [part.env for part in parts]

    def picked(*batches: Any) -> Any:
        return np.array([*map(getitem, batches, envs)])

    trees = [(part.step.transition, part.step.stepped.seen.observation) for part in parts]
    row, observation = jax.tree.map(picked, *trees)
    episodes = [each for step, env, _ in parts for each in step.episodes if each.env == env]
    outcome = (row.next_observation, row.reward, row.terminated, row.truncated)
    return Step(row, Stepped(*outcome, _Infos(parts), Seen(observation, None)), episodes)
