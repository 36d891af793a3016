"""sb3-contrib's `TimeFeatureWrapper`, which RL Zoo's rows for robots name."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from rollwright.errors import SpaceError
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_KEY = "observation"


class TimeFeatureWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Appends the share of the episode's time that is left (Pardo et al. 2018).

    Args:
        env: It observes a vector, or a Dict with one under "observation".
        max_steps: The length of an episode, if the environment was registered with none.
        test_mode: Always append 1.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], max_steps: int = 1000, test_mode: bool = False
    ) -> None:
        super().__init__(env)
        space = env.observation_space
        box = space.spaces.get(_KEY) if isinstance(space, Dict) else space
        if not (isinstance(box, Box) and len(box.shape) == 1):
            raise SpaceError(
                f"TimeFeatureWrapper needs a vector, alone or under {_KEY!r}, not {space}."
            )
        low, high = (
            np.append(box.low, 0).astype(box.dtype),
            np.append(box.high, 1).astype(box.dtype),
        )
        longer = self._longer = Box(low, high, dtype=low.dtype.type)
        self.observation_space = (
            Dict([*{**space.spaces, _KEY: longer}.items()]) if isinstance(space, Dict) else longer
        )
        registered = env.spec.max_episode_steps if env.spec else None
        self._limit: int = registered or checked("max_steps", max_steps, checks.count())
        self._is_still: bool = checked("test_mode", test_mode, checks.flag)
        self._steps = 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        observation, info = self.env.reset(**options)
        return self._timed(observation), info

    def step(self, action: Any) -> Any:
        self._steps += not self._is_still
        observation, *rest = self.env.step(action)
        return self._timed(observation), *rest

    def _timed(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return {**observation, _KEY: self._timed(observation[_KEY])}
        return np.append(observation, 1 - self._steps / self._limit).astype(self._longer.dtype)
