"""Finding out that an environment stacks frames, so that a replay can store each once."""

from typing import Any, NamedTuple

from gymnasium.wrappers import FrameStackObservation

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


def stacking_of(env: Any) -> Stacking:
    """What the wrappers of a Gymnasium environment, a vector or an SB3 `VecEnv` say."""
    while env is not None:
        attributes, name = getattr(env, "__dict__", {}), type(env).__name__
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
