"""Any environment of images as one of objects."""

import itertools
from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError, SpaceError
from rollwright.skills.vision.screen import Film, is_image
from rollwright.skills.vision.tracker import Tracker
from rollwright.storage import checkpoint

_EPISODES = (125,) * 8 + (250, 250, 500)  # many starts show what is placed anew at each
WATCHED_FRAMES = sum(_EPISODES)
_MEAN_HOLD, _BLOCK = 6, 100


def watch(env: gymnasium.Env[Any, Any], seed: int) -> Tracker:
    """Fit a tracker to `WATCHED_FRAMES` steps of held random actions."""
    film, steps = Film(), _at_random(env, seed)
    while block := list(itertools.islice(steps, _BLOCK)):
        film.extend(*map(np.array, zip(*block, strict=True)))
    return Tracker._of(film)


def _at_random(env: gymnasium.Env[Any, Any], seed: int) -> Iterator[tuple[Array, bool]]:
    random = np.random.default_rng(seed)
    env.action_space.seed(seed)
    for number, length in enumerate(_EPISODES):
        starts, action = True, None
        for step in range(length):
            if starts:
                observation, _ = env.reset(seed=None if number or step else seed)
            yield np.array(observation), starts
            if starts or random.random() * _MEAN_HOLD < 1:
                action = env.action_space.sample()
            observation, _, *ends, _ = env.step(action)
            starts = any(ends)


class TrackObjects(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes a `Dict` of the objects in an environment's frames, as a `Tracker` finds them.

    Args:
        env: One whose observations are images, or stacks of them.
        tracker: A tracker, or the path of one. By default one is fitted now, to 2,000 steps of
            random play from a fixed seed, so that every copy gets the same.
        draw: Have `render` give the observed frame, with a box round each object.
    """

    tracker: Tracker
    """The one in use."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        tracker: Tracker | checkpoint.Target | None = None,
        *,
        draw: bool = False,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise SettingError(f"TrackObjects wraps one environment, not {env!r:.60}.")
        super().__init__(env)
        if not is_image(env.observation_space):
            raise SpaceError(f"TrackObjects needs images, not {env.observation_space!s:.200}.")
        if tracker is None:
            tracker = watch(env, 0)
            env.reset(seed=int(np.random.randint(2**31)))
            env.action_space.seed()
        self.tracker = tracker if isinstance(tracker, Tracker) else Tracker.load(tracker)
        self.observation_space, self._draws = self.tracker.observation_space, draw
        self._memory: Array | None = None
        self._latest: tuple[Any, dict[str, Array]] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Gymnasium's `reset`."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._memory = None
        return self._objects(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Gymnasium's `step`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._objects(observation), reward, terminated, truncated, info

    def _objects(self, observation: Any) -> dict[str, Array]:
        objects, self._memory = self.tracker.track(observation, self._memory)
        self._latest = observation, objects
        return objects

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """The environment's own, unless it draws."""
        return "rgb_array" if self._draws else self.env.render_mode

    def render(self) -> Any:
        """Gymnasium's `render`."""
        if not self._draws:
            return self.env.render()
        if self._latest is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self.tracker.draw(*self._latest)
