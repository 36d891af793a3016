"""One Gymnasium environment, trusted with nothing: all that it returns is copied and checked."""

import copy
from typing import Any

import gymnasium

from rollwright.envs.attributes import parameters
from rollwright.envs.host.base import LIFE_LOST, Info, Options
from rollwright.envs.stacking import Stacking, stacking_of
from rollwright.envs.values import Array, read_mask, read_observation, read_scalar
from rollwright.errors import SpaceError
from rollwright.maths.layout import Spaces

# Plain tuples: named ones cost several times as much to make, and to send between processes.
Glimpse = tuple[Any, Array | None]
"""One environment's observation and action mask."""
Move = tuple[Any, float, bool, bool, Info, Glimpse]
"""One environment's step, as Gymnasium gives it, and what to act on next."""


class SingleEnv:
    """Steps one environment, and resets it as soon as an episode ends."""

    def __init__(self, env: Any) -> None:
        if not all(hasattr(env, name) for name in ("step", "observation_space", "action_space")):
            raise SpaceError(
                f"Expected a Gymnasium environment with both spaces, but got {type(env).__name__}."
            )
        self.env = env
        self.spaces = Spaces.of(env.observation_space, env.action_space)
        self._options: Options = None
        self._mask_method = self._attribute("action_masks", None)

    def describe(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def stacking(self) -> Stacking:
        return stacking_of(self.env)

    def parameters(self) -> dict[str, Any]:
        return parameters(self.env)

    def reset(self, seed: int | None, options: Options) -> Glimpse:
        self._options = options
        arguments: dict[str, Any] = {} if seed is None else {"seed": seed}
        if options is not None:
            arguments["options"] = dict(options)
        result = self.env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise SpaceError("reset must return (observation, info), as Gymnasium requires")
        return read_observation(self.spaces.observation, result[0]), self._mask(result[1])

    def step(self, action: Any) -> Move:
        result = self.env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise SpaceError(
                "step must return (observation, reward, terminated, truncated, info), "
                "as Gymnasium requires"
            )
        observation, reward, terminated, truncated, info = result
        observation = read_observation(self.spaces.observation, observation)
        reward = read_scalar("reward", reward)
        terminated = terminated is not False and bool(read_scalar("terminated", terminated))
        truncated = truncated is not False and bool(read_scalar("truncated", truncated))
        if not (terminated or truncated):
            return observation, reward, False, False, dict(info), (observation, self._mask(info))
        # The reset may overwrite arrays that the info still points to.
        info = {name: _detached(value) for name, value in info.items()}
        if not terminated and callable(self._mask_method):  # a timeout's target needs it
            info["action_mask"] = self._mask(info)
        if not self._attribute("was_real_done", True):  # as SB3's EpisodicLifeEnv tells
            info[LIFE_LOST] = True
        return observation, reward, terminated, truncated, info, self.reset(None, self._options)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        member = self._attribute(name)
        return member(*args, **kwargs) if callable(member) else member

    def _attribute(self, name: str, *default: Any) -> Any:
        if isinstance(self.env, gymnasium.Wrapper) and self.env.has_wrapper_attr(name):
            return self.env.get_wrapper_attr(name)
        return getattr(self.env, name, *default)

    def _mask(self, info: Info) -> Array | None:
        mask = self._mask_method() if callable(self._mask_method) else info.get("action_mask")
        return None if mask is None else read_mask(self.spaces.action, mask)


def _detached(value: Any) -> Any:
    return copy.copy(value) if hasattr(value, "__array__") or type(value) in (list, dict) else value
