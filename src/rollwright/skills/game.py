"""The game that a chain is learned in."""

import copy
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import TimeLimit

from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.opening import can_copy, single_maker
from rollwright.errors import SpaceError
from rollwright.evaluation.collect import Experience, collect
from rollwright.maths.layout import Spaces
from rollwright.skills.options.course import Course
from rollwright.skills.options.levels import CompiledLevel, HostLevel
from rollwright.skills.scene import require_playable
from rollwright.skills.vision.tracker import Tracker
from rollwright.skills.vision.wrapper import TrackObjects, watch

_COPIES = 4


class Game:
    """An id, a factory or a compiled environment is copied. Any other object is used as it is."""

    def __init__(self, env: Any, env_kwargs: dict[str, Any]) -> None:
        self._make = single_maker(env, env_kwargs, compiled=True)
        self._first, self.can_copy = self._make(), can_copy(env)
        require_playable(self._first.observation_space, self._first.action_space)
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

    def watch(self, seed: int) -> Tracker:
        """Fit a tracker to its frames."""
        env = self._make()
        try:
            return watch(env, seed)
        finally:
            if self.can_copy:
                env.close()

    def through(self, tracker: Tracker, *, draw: bool = False) -> "Game":
        """The same game, with the objects in its frames as observations."""

        def make() -> Any:
            return TrackObjects(self._make(), tracker, draw=draw)

        return Game(make if self.can_copy else make(), {})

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
