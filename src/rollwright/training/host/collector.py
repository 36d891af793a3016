"""The collector for environments that Python steps, which evaluation and `collect` use too."""

import collections
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs import values
from rollwright.envs.base import EnvBatch, Info, Observed, Options, StepResult, blaming, record
from rollwright.envs.host.scoring import Scores
from rollwright.errors import EnvError
from rollwright.training.host.rows import stacked
from rollwright.training.rollout import CLIPPED, RolloutSpec
from rollwright.transition import Episode, Transition

Actor = Callable[[Observed, values.Array], tuple[Any, dict[str, Any]]]
"""(what is seen, which episodes start) → a batch of raw actions, and their extras."""


class HostCollector:
    """Turns an actor and environments into checked transitions and finished episodes."""

    _starts: values.Array

    def __init__(self, envs: EnvBatch, spec: RolloutSpec) -> None:
        self.envs, self.spec = envs, spec
        self._clipped = values.action_clipper(envs.spaces.action, envs.n_envs)
        self._observed = Observed(None, None)
        self._forget()

    @property
    def running(self) -> bool:
        """Whether the episodes that we know of are still those of the environments."""
        return self.envs.driven_by is self

    @property
    def episode_starts(self) -> values.Array:
        """Which environments are at the start of an episode."""
        return self._starts

    def restart(self, seed: int | None, options: Options = None, *, at: int = 0) -> None:
        """Abandon any open episodes and start new ones. `at` is the step count, for errors."""
        seed = self.envs.next_seed if seed is None else seed
        self.envs.driven_by = self.envs.next_seed = None
        try:
            self._observed = self._checked(self.envs.reset(seed, options))
        except EnvError as error:
            error.step = at
            raise
        self._forget()
        self.envs.driven_by = self

    def join(self, observed: Observed, returns: values.Array, lengths: values.Array) -> None:
        """Go on with episodes that another collector has played so far."""
        self._observed, self._starts = observed, lengths == 0
        self._scores.returns, self._scores.lengths = returns.tolist(), lengths.tolist()
        self.envs.driven_by = self

    def cut(self, last: Transition, result: StepResult, at: int) -> tuple[Transition, StepResult]:
        """Truncate the episodes that go on after this step, and reset every environment."""
        going_on = np.flatnonzero(self._scores.lengths).tolist()
        episodes = [*result.episodes, *(self.finish(i, result.infos[i], at) for i in going_on)]
        self.restart(None, at=at)
        truncated: Any = result.truncated | ~last.terminated
        result = result._replace(truncated=truncated, observed=self._observed, episodes=episodes)
        return last._replace(truncated=truncated), result

    def step(self, actor: Actor, at: int) -> tuple[Transition, StepResult]:
        """Act once in every environment. `at` is the step count once that is done."""
        try:
            return self._step(actor, at)
        except BaseException as error:
            self.envs.driven_by = None
            if isinstance(error, EnvError):
                error.step = at
            raise

    def _step(self, actor: Actor, at: int) -> tuple[Transition, StepResult]:
        spaces, observed = self.envs.spaces, self._observed
        action, extras = actor(observed, self._starts)
        result = self.envs.step(self._clipped(action))
        successor, reward, terminated, truncated, _, current, _, idle, life_lost, _ = result
        reward = reward.astype(np.float32)
        values.check_finite("reward", reward)
        if successor is not current.observation:
            values.check_observation(spaces.observation, successor)
        self._observed = self._checked(current)
        if (self._observed.action_mask is None) != (observed.action_mask is None):
            raise EnvError("the action mask must come with every reset and step, or with none")
        if observed.action_mask is not None:
            extras["action_mask"] = observed.action_mask
            extras["next_action_mask"] = self._next_mask(result)
        if self.spec.record_info:
            extras = self.spec.joined(extras, self._recorded(result))
        starts = ended = terminated | truncated
        if life_lost is not None:
            terminated, starts = terminated | (life_lost & ~truncated), ended | life_lost
        self._starts = starts if idle is None else starts | idle
        fields = observed.observation, action, reward, successor, terminated, truncated, extras
        transition = record(Transition, fields)
        if finished := self._scores.add(result, ended):
            episodes = [self.finish(env, result.infos[env], at) for env in finished]
            result = result._replace(episodes=episodes)
        return transition, result

    def _next_mask(self, result: StepResult) -> values.Array:
        """The true successors' masks. Where an ending shows none, every action counts as legal."""
        masks = np.array(result.observed.action_mask)
        masks[result.terminated | result.truncated] = True
        for env in np.flatnonzero(result.truncated & ~result.terminated).tolist():
            if (final := result.infos[env].get("action_mask")) is not None:
                with blaming(env):
                    masks[env] = values.read_mask(self.envs.spaces.action, final)
        return masks

    def _checked(self, observed: Observed) -> Observed:
        values.check_observation(self.envs.spaces.observation, observed.observation)
        if observed.action_mask is None:
            return observed
        if not self.spec.masks:
            return Observed(observed.observation, None)
        values.check_mask(self.envs.spaces.action, observed.action_mask)
        return observed

    def _recorded(self, result: StepResult) -> dict[str, values.Array]:
        columns: dict[str, values.Array] = {}
        for env, info in enumerate(result.infos):
            if result.idle is not None and result.idle[env]:
                continue
            for name, value in self.spec.recorded(info, env).items():
                with blaming(env):
                    if name not in columns:
                        columns[name] = np.zeros((self.envs.n_envs, *np.shape(value)), np.float32)
                    shape = columns[name].shape[1:]
                    columns[name][env] = values.read_numbers(f"info[{name!r}]", value, shape)
        for name, column in columns.items():
            values.check_finite(f"info[{name!r}]", column)
        return columns

    def finish(self, env: int, info: Info, at: int) -> Episode:
        """Score the episode under way as it stands."""
        with blaming(env):
            logged = {
                name: values.read_scalar(f"info[{name!r}]", value)
                for name, value in self.spec.logged(info, env).items()
            }
        if self.envs.clips_rewards:
            logged[CLIPPED] = 1.0
        return Episode(at, env, *self._scores.finish(env, info), logged)

    def _forget(self) -> None:
        self._scores = Scores(self.envs.n_envs)
        self._starts = np.ones(self.envs.n_envs, bool)


class _Queued(NamedTuple):
    """One environment's part of a step."""

    transition: Transition
    result: StepResult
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
        part = self._parts[index]
        return part.result.infos[part.env]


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

    def add(self, transition: Transition, result: StepResult) -> None:
        """Queue a step for the environments that really took it."""
        assert result.idle is not None
        flags = zip(result.idle.tolist(), transition.ended.tolist(), strict=True)
        for env, (is_idle, has_ended) in enumerate(flags):
            if not is_idle:
                self._columns[env].append(_Queued(transition, result, env, has_ended))

    def pop(self, wanted: int) -> tuple[Transition, StepResult, Transition] | None:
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
        row, result = _joined(parts)
        are_cut = self._are_closed & ~result.terminated
        return row, result, row._replace(truncated=row.truncated | are_cut)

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


def _joined(parts: list[_Queued]) -> tuple[Transition, StepResult]:
    envs = [part.env for part in parts]

    def picked(batches: Sequence[Any]) -> Any:
        return np.array([*map(getitem, batches, envs)])

    row = stacked([part.transition for part in parts], picked)
    observation = stacked([part.result.observed.observation for part in parts], picked)
    episodes = [each for part in parts for each in part.result.episodes if each.env == part.env]
    outcome = (row.next_observation, row.reward, row.terminated, row.truncated)
    return row, StepResult(*outcome, _Infos(parts), Observed(observation, None), episodes=episodes)
