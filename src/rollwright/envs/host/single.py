"""One Gymnasium environment, trusted with nothing: all that it returns is copied and checked."""

from typing import Any

import gymnasium

from rollwright.envs.attributes import parameters
from rollwright.envs.host.base import LIFE_LOST, Info, Options
from rollwright.envs.host.layers import attribute
from rollwright.envs.host.reporting import detached
from rollwright.envs.host.scoring import RewardTap
from rollwright.envs.host.seeding import seed_sources
from rollwright.envs.stacking import Stacking, stacking_of
from rollwright.envs.values import Array, read_mask, read_observation, read_scalar
from rollwright.errors import SpaceError
from rollwright.maths.layout import Spaces

# Plain tuples: named ones cost several times as much to make, and to send between processes.
Glimpse = tuple[Any, Array | None]
"""One environment's observation and action mask."""
Move = tuple[Any, float, bool, bool, Info, Glimpse, float]
"""One environment's step, as Gymnasium gives it; what to act on next; and the raw reward."""


class SingleEnv:
    """Steps one environment, and resets it as soon as an episode ends."""

    def __init__(self, env: Any, *, in_worker: bool = False) -> None:
        if not all(hasattr(env, name) for name in ("step", "observation_space", "action_space")):
            raise SpaceError(
                f"Expected a Gymnasium environment with both spaces, but got {type(env).__name__}."
            )
        self.env, self._in_worker = env, in_worker
        self.spaces = Spaces.of(env.observation_space, env.action_space)
        self._options: Options = None
        self._mask_method = attribute(env, "action_masks", None)
        self._tap = RewardTap.beneath(env)

    def describe(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def stacking(self) -> Stacking:
        return stacking_of(self.env)

    def parameters(self) -> dict[str, Any]:
        return parameters(self.env)

    def reset(self, seed: int | None, options: Options, once: Options = None) -> Glimpse:
        """Later resets reuse `options`, but not those that are given `once`."""
        self._options, tap = options, self._tap
        arguments: dict[str, Any] = {}
        if seed is not None:
            arguments["seed"] = seed
            seed_sources(self.env, seed, in_worker=self._in_worker)
        if options is not None or once:
            arguments["options"] = {**(once or {}), **(options or {})}
        reset = self.env.reset
        result = reset(**arguments) if tap is None else tap.call(reset, **arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise SpaceError("reset must return (observation, info), as Gymnasium requires")
        return read_observation(self.spaces.observation, result[0]), self._mask(result[1])

    def step(self, action: Any) -> Move:
        tap = self._tap
        result = self.env.step(action) if tap is None else tap.call(self.env.step, action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise SpaceError(
                "step must return (observation, reward, terminated, truncated, info), "
                "as Gymnasium requires"
            )
        observation, reward, terminated, truncated, info = result
        observation = read_observation(self.spaces.observation, observation)
        reward = reward if type(reward) is float else read_scalar("reward", reward)
        raw = reward if tap is None else float(tap.take(reward))
        terminated = terminated is not False and bool(read_scalar("terminated", terminated))
        truncated = truncated is not False and bool(read_scalar("truncated", truncated))
        if not (terminated or truncated):
            has_mask = self._mask_method is not None or "action_mask" in info
            glimpse = observation, self._mask(info) if has_mask else None
            return observation, reward, False, False, dict(info), glimpse, raw
        info = detached(info)
        if not terminated and callable(self._mask_method):  # a timeout's target needs it
            info["action_mask"] = self._mask(info)
        if not attribute(self.env, "was_real_done", True):  # as SB3's EpisodicLifeEnv tells
            info[LIFE_LOST] = True
        glimpse = self.reset(None, self._options)
        return observation, reward, terminated, truncated, info, glimpse, raw

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        member = attribute(self.env, name)
        return member(*args, **kwargs) if callable(member) else member

    def _mask(self, info: Info) -> Array | None:
        mask = self._mask_method() if callable(self._mask_method) else info.get("action_mask")
        return None if mask is None else read_mask(self.spaces.action, mask)
