"""Stacking frames, and finding out that an environment does, so that a replay stores each once."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation

from rollwright.errors import SpaceError
from rollwright.maths.layout import Leaf


class Stacking(NamedTuple):
    """How many frames an observation holds, oldest first."""

    depth: int = 1
    last: bool | None = None
    """Whether they lie along the last axis, not the first. None takes an image's channels."""

    def is_last(self, leaf: Leaf) -> bool:
        """Along which end of this leaf's axes the frames lie."""
        if self.last is not None:
            return self.last
        return len(leaf.shape) == 3 and leaf.shape[0] >= leaf.shape[2]


class StackedFrames(gymnasium.ObservationWrapper[Any, Any, Any]):
    """SB3's `VecFrameStack`: along an image's channels or else the last axis, padded with zeros."""

    def __init__(self, env: gymnasium.Env[Any, Any], depth: int) -> None:
        space = env.observation_space
        if not (isinstance(space, Box) and space.shape):
            raise SpaceError(f"frame_stack needs Box observations, not {space}.")
        super().__init__(FrameStackObservation(env, depth, padding_type="zero"))
        is_first = len(space.shape) == 3 and space.shape[0] < space.shape[2]
        self.stacking, self._axis = Stacking(depth, not is_first), 0 if is_first else -1
        low, high = (self.observation([bound] * depth) for bound in (space.low, space.high))
        self.observation_space = Box(low, high, dtype=low.dtype)

    def observation(self, observation: Any) -> Any:
        return np.concatenate(observation, self._axis)


def stacking_of(env: Any) -> Stacking:
    """What the wrappers of a Gymnasium environment, a vector or an SB3 `VecEnv` say."""
    while env is not None:
        attributes, name = getattr(env, "__dict__", {}), type(env).__name__
        if isinstance(env, StackedFrames):
            return env.stacking
        if isinstance(env, FrameStackObservation):
            return Stacking(env.stack_size, last=False)
        if name == "VecFrameStack":
            first = getattr(env.stacked_obs, "channels_first", None)  # a Dict has one for each
            return Stacking(env.stacked_obs.n_stack, None if first is None else not first)
        if name == "AtariVectorEnv":
            return Stacking(env.single_observation_space.shape[0], last=False)
        if name in ("SyncVectorEnv", "DummyVecEnv"):
            return stacking_of(env.envs[0])
        env = attributes.get("env", attributes.get("venv"))
    return Stacking()
