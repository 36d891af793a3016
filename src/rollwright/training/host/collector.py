"""The collector for environments that Python steps, which evaluation and `collect` use too."""

import collections
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import jax
import numpy as np

from rollwright.envs import values
from rollwright.envs.host.base import HostEnvs, Info, Observed, Options, StepResult, blaming
from rollwright.errors import EnvError
from rollwright.training.rollout import CLIPPED, RolloutSpec
from rollwright.transition import Episode, Transition

Actor = Callable[[Observed, values.Array], tuple[Any, dict[str, Any]]]
"""(what is seen, which episodes start) → a batch of raw actions, and their extras."""


class Step(NamedTuple):
    """One step of every environment."""

    transition: Transition
    stepped: StepResult
    episodes: list[Episode]
    """Those that it finished."""


class HostCollector:
    """Turns an actor and environments into checked transitions and finished episodes."""

    _starts: values.Array

    def __init__(self, envs: HostEnvs, plan: RolloutSpec) -> None:
        self.envs, self.plan = envs, plan
        self._seen = Observed(None, None)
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
            self._seen = self._checked(self.envs.reset(seed, options))
        except EnvError as error:
            error.step = at
            raise
        self._forget()
        self.envs.driven_by = self

    def join(self, seen: Observed, returns: values.Array, lengths: values.Array) -> None:
        """Go on with episodes that another collector has played so far."""
        self._seen, self._starts = seen, lengths == 0
        self._rewards, self._lengths = returns.tolist(), lengths.tolist()
        self.envs.driven_by = self

    def cut(self, last: Step, at: int) -> Step:
        """Truncate the episodes that go on after `last`, and reset every environment."""
        going_on = np.flatnonzero(self._lengths).tolist()
        episodes = [self.finish(env, last.stepped.infos[env], at) for env in going_on]
        self.restart(None, at=at)
        truncated: Any = last.stepped.truncated | ~last.transition.terminated
        stepped = last.stepped._replace(truncated=truncated, seen=self._seen)
        transition = last.transition._replace(truncated=truncated)
        return Step(transition, stepped, last.episodes + episodes)

    def step(self, actor: Actor, at: int) -> Step:
        """Act once in every environment. `at` is the step count once that is done."""
        try:
            return self._step(actor, at)
        except BaseException as error:
            self.envs.driven_by = None
            if isinstance(error, EnvError):
                error.step = at
            raise

    def _step(self, actor: Actor, at: int) -> Step:
        spaces, seen = self.envs.spaces, self._seen
        action, extras = actor(seen, self._starts)
        stepped = self.envs.step(values.action_for_environment(spaces.action, action))
        reward = stepped.reward.astype(np.float32)
        values.check_finite("reward", reward)
        if stepped.next_observation is not stepped.seen.observation:
            values.check_observation(spaces.observation, stepped.next_observation)
        self._seen = self._checked(stepped.seen)
        if (self._seen.action_mask is None) != (seen.action_mask is None):
            raise EnvError("the action mask must come with every reset and step, or with none")
        if seen.action_mask is not None:
            extras["action_mask"] = seen.action_mask
            extras["next_action_mask"] = self._next_mask(stepped)
        if self.plan.record_info:
            extras = self.plan.joined(extras, self._recorded(stepped))
        terminated = stepped.terminated
        starts = ended = terminated | stepped.truncated
        if stepped.life_lost is not None:
            terminated = terminated | (stepped.life_lost & ~stepped.truncated)
            starts = ended | stepped.life_lost
        self._starts = starts if stepped.idle is None else starts | stepped.idle
        outcome: Any = (reward, stepped.next_observation, terminated, stepped.truncated)
        transition = Transition(seen.observation, action, *outcome, extras)  # type: ignore[call-arg]
        return Step(transition, stepped, self._score(stepped, ended, at))

    def _next_mask(self, stepped: StepResult) -> values.Array:
        """The true successors' masks. Where an ending shows none, every action counts as legal."""
        masks = np.array(stepped.seen.action_mask)
        masks[stepped.terminated | stepped.truncated] = True
        for env in np.flatnonzero(stepped.truncated & ~stepped.terminated).tolist():
            if (final := stepped.infos[env].get("action_mask")) is not None:
                with blaming(env):
                    masks[env] = values.read_mask(self.envs.spaces.action, final)
        return masks

    def _checked(self, seen: Observed) -> Observed:
        values.check_observation(self.envs.spaces.observation, seen.observation)
        if not self.plan.masks:
            return Observed(seen.observation, None)
        values.check_mask(self.envs.spaces.action, seen.action_mask)
        return seen

    def _recorded(self, stepped: StepResult) -> dict[str, values.Array]:
        columns: dict[str, values.Array] = {}
        for env, info in enumerate(stepped.infos):
            if stepped.idle is not None and stepped.idle[env]:
                continue
            for name, value in self.plan.recorded(info, env).items():
                with blaming(env):
                    if name not in columns:
                        columns[name] = np.zeros((self.envs.n_envs, *np.shape(value)), np.float32)
                    shape = columns[name].shape[1:]
                    columns[name][env] = values.read_numbers(f"info[{name!r}]", value, shape)
        for name, column in columns.items():
            values.check_finite(f"info[{name!r}]", column)
        return columns

    def _score(self, stepped: StepResult, ended: values.Array, at: int) -> list[Episode]:
        # Plain lists: for the few environments that Python can step, they beat NumPy's overhead.
        rewards = stepped.reward if stepped.raw_reward is None else stepped.raw_reward
        idle, lost = stepped.idle, stepped.life_lost
        for env, reward in enumerate(rewards.tolist()):
            if idle is None or not idle[env]:
                self._rewards[env] += reward
                self._lengths[env] += 1
        if True not in ended.tolist():
            return []
        finished = np.flatnonzero(ended if lost is None else ended & ~lost).tolist()
        return [self.finish(env, stepped.infos[env], at) for env in finished]

    def finish(self, env: int, info: Info, at: int) -> Episode:
        """Score the episode under way as it stands."""
        reward, length = self._rewards[env], self._lengths[env]
        monitored = info.get("episode")
        if isinstance(monitored, dict) and {"r", "l"} <= monitored.keys():
            reward, length = monitored["r"], monitored["l"]  # from beneath any reward wrappers
        with blaming(env):
            logged = {
                name: values.read_scalar(f"info[{name!r}]", value)
                for name, value in self.plan.logged(info, env).items()
            }
        if self.envs.clips_rewards:
            logged[CLIPPED] = 1.0
        self._rewards[env] = self._lengths[env] = 0
        return Episode(at, env, float(reward), int(length), logged)

    def _forget(self) -> None:
        self._rewards = [0.0] * self.envs.n_envs
        self._lengths = [0] * self.envs.n_envs
        self._starts = np.ones(self.envs.n_envs, bool)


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
    return Step(row, StepResult(*outcome, _Infos(parts), Observed(observation, None)), episodes)
