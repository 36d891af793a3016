"""The game that a chain is learned in, and trials of whether an edge's options work in it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.opening import can_copy, single_maker
from rollwright.envs.values import Array
from rollwright.errors import SpaceError, import_extra
from rollwright.evaluation.collect import Experience, collect
from rollwright.maths.layout import Spaces
from rollwright.skills.options.course import Course
from rollwright.skills.options.levels import CompiledLevel, HostLevel
from rollwright.skills.scene import Scene

_COPIES = 4


class Game:
    """An id, a factory or a compiled environment is copied. Any other object is used as it is."""

    def __init__(self, env: Any, env_kwargs: dict[str, Any]) -> None:
        self._make = single_maker(env, env_kwargs, compiled=True)
        self._first, self.can_copy = self._make(), can_copy(env)
        Scene.of(self._first.observation_space, self._first.action_space)
        self.spaces = Spaces.of(self._first.observation_space, self._first.action_space)
        self.n_envs = _COPIES if self.can_copy else 1
        self._is_compiled = isinstance(self._first, CompiledEnv)
        if self.can_copy:
            self._first.close()

    @property
    def env(self) -> Any:
        """Itself, as agents take it."""
        return self._first if self._is_compiled else self._for_agents(self._make)

    def _for_agents(self, make: Callable[[], Any]) -> Any:
        """A factory, where agents need one to make their copies; or else what it makes."""
        return make if self.can_copy and not self._is_compiled else make()

    def limited(self, frames: int) -> Any:
        """The same, with episodes that are sure to end."""
        if self._is_compiled:
            env = copy.copy(self._first)
            env.max_episode_steps = min(env.max_episode_steps or frames, frames)
            return env
        return self._for_agents(lambda: TimeLimit(self._make(), frames))

    def level(self, course: Course) -> Any:
        """One environment."""
        if self._is_compiled:
            return CompiledLevel(self._first, course)
        return HostLevel(self._make(), course)

    def levels(self, course: Course) -> Any:
        """The same, in a form that an agent can copy if the game can be copied."""
        return self._for_agents(lambda: self.level(course))

    def play(self, policy: Any, env: Any, frames: int, seed: int, **options: Any) -> Experience:
        """In the game or a level, for these frames rounded down to whole steps of all copies."""
        n_envs = self.n_envs
        return collect(
            policy, env, steps=frames // n_envs * n_envs, n_envs=n_envs, seed=seed, **options
        )

    def explore(self, policy: Any, frames: int, seed: int) -> Experience:
        """The same, in the game itself."""
        played = self.play(policy, self.env, frames, seed)
        if "action_mask" in played.extras:
            raise SpaceError("Skill discovery cannot keep to this environment's action masks.")
        return played


_LEAST_ODDS = 3.0
_LEVEL, _STRETCHES = 0.01, 12


class Trial(NamedTuple):
    """Shares of frames, for each option."""

    active_rates: Array
    """That rewarded it, while it ran."""
    overall_rates: Array
    """That would have, whichever ran."""
    random_rates: Array
    """That would have, under random choice."""
    action_frequencies: Array
    """With a column for each action of its level; or none, if those are parameters."""
    odds_ratio: float
    """Of the target doing what the running option is after, against random choice."""
    p_value: float
    frames: int

    @property
    def is_passed(self) -> bool:
        return self.odds_ratio >= _LEAST_ODDS and self.p_value < _LEVEL


def trial(game: Game, course: Course, agent: Any, frames: int, seed: int) -> Trial:
    """Half of the frames go to the options, each run for a while, and half to random choice.

    The test counts what the target does wherever the parent is. Chasing an object that goes its
    own way earns an option's reward, but does not change that count.
    """
    level, wanted = game.levels(course), {"record_info": ("option", "met", "occurred")}
    own = game.play(agent, level, frames // 2, seed, deterministic=True, **wanted)
    chance = game.play("random", level, frames // 2, seed + 1000, **wanted)
    met, option = own.extras["met"], own.extras["option"].astype(int)
    is_active = option[:, None] == np.arange(met.shape[1])
    shares = is_active / is_active.sum(0).clip(min=1)
    choices = own.actions.reshape(len(own), -1)[:, :1] == np.arange(
        getattr(course.controls.space, "n", 0)
    )

    hits = (
        (own.extras["occurred"] * is_active).sum(1),
        chance.extras["occurred"] @ is_active.mean(0),
    )
    odds = [(each.sum() + 0.5) / (len(each) - each.sum() + 0.5) for each in hits]
    # Neighbouring frames are alike, so the samples are stretches of them.
    samples = ([part.mean() for part in np.array_split(each, _STRETCHES)] for each in hits)
    stats = import_extra("scipy.stats", "Skill discovery", "skills")
    return Trial(
        (met * shares).sum(0),
        met.mean(0),
        chance.extras["met"].mean(0),
        shares.T @ choices,
        float(odds[0] / odds[1]),
        float(stats.mannwhitneyu(*samples, alternative="greater").pvalue),
        len(own) + len(chance),
    )
