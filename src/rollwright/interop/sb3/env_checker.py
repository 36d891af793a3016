"""SB3's `check_env`: a few random steps, held to what agents need of an environment."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from rollwright.envs import values
from rollwright.envs.base import blaming
from rollwright.envs.host.separate import SingleEnv
from rollwright.envs.host.wrappers import attribute
from rollwright.errors import EnvError, RollwrightError, SpaceError
from rollwright.maths.layout import Layout, Spaces, is_bounded

_STEPS = 10
_LEAST_SIDE = 36  # of the Nature CNN's input


class CheckError(EnvError, AssertionError):
    """Scripts for SB3 catch an `AssertionError`."""


def check_env(env: Any, warn: bool = True, skip_render_check: bool = True) -> None:
    """Raise an error that says what is wrong with an environment, if anything is.

    Args:
        env: One Gymnasium environment. It is reset and stepped.
        warn: Also point out what is allowed, but tends to make learning worse.
        skip_render_check: Do not call `render`.
    """
    try:
        with blaming():
            spaces = _check(env, skip_render_check)
    except RollwrightError as error:
        problem = (error.problem, None, error.detail) if isinstance(error, EnvError) else None
        raise CheckError(*problem or (str(error).rstrip("."), None, "")) from error
    for advice in _advice(spaces) if warn else ():
        warnings.warn(advice, stacklevel=2)


def _check(env: Any, skip_render_check: bool) -> Spaces:
    if not isinstance(env, gymnasium.Env):
        raise SpaceError(f"check_env needs an instance of gymnasium.Env, not {type(env).__name__}")
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        raise SpaceError(
            "reset must take seed=, as in reset(self, seed=None, options=None)"
        ) from None
    single = SingleEnv(_Strict(env))
    (_, mask), spaces = single.reset(None, None, None), single.spaces
    sampler = copy.deepcopy(env.action_space)
    for _ in range(_STEPS):
        values.check_mask(spaces.action, None if mask is None else mask[None])
        is_masked = mask is not None and isinstance(sampler, gymnasium.spaces.Discrete)
        action = sampler.sample(mask.astype(np.int8)) if is_masked else sampler.sample()
        *_, events = single.step(action)
        mask = None if events is None else events[-1]
    if not skip_render_check and env.render_mode is not None:
        frame: Any = env.render()
        if env.render_mode == "rgb_array" and np.ndim(frame) != 3:
            raise SpaceError(f'with render_mode="rgb_array", render gave {frame!r:.60}')
    return spaces


class _Strict(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Refuses what training would quietly convert. `SingleEnv` refuses the rest."""

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(seed=0)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            self._check_observation("reset", result[0])
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if isinstance(result, tuple) and len(result) == 5:
            observation, reward, terminated, truncated, info = result
            self._check_observation("step", observation)
            if np.ndim(reward) or not np.isfinite(values.read_scalar("the reward", reward)):
                raise SpaceError(f"the reward must be one finite number, got {reward!r:.60}")
            for name, flag in {"terminated": terminated, "truncated": truncated}.items():
                if not isinstance(flag, bool | np.bool_):
                    raise SpaceError(f"{name} must be True or False, got {flag!r:.60}")
            self._check_goals(observation, reward, info)
        return result

    def _check_observation(self, method: str, observation: Any) -> None:
        layout = Layout(space := self.observation_space, f"{method}'s observation")
        if isinstance(space, gymnasium.spaces.Dict) and isinstance(observation, dict):
            for key in observation.keys() - space.spaces.keys():
                raise SpaceError(f"{layout.role} has the key {key!r}, which its space lacks")
        for leaf, part in layout.pairs(observation):
            array = values.read_any(leaf.label, part)
            if array.shape != leaf.shape:
                raise SpaceError(f"{leaf.label} has shape {array.shape}, not {leaf.shape}")
            if not leaf.discrete and not isinstance(part, np.ndarray):
                raise SpaceError(f"{leaf.label} must be a NumPy array, not {type(part).__name__}")
            if not (
                array.dtype.kind != "f" if leaf.discrete else np.can_cast(array.dtype, leaf.dtype)
            ):
                raise SpaceError(f"{leaf.label} holds {array.dtype}, but its space {leaf.dtype}")
            if (outside := ~((leaf.low <= array) & (array <= leaf.high))).any():
                value, low, high = (each[outside][0] for each in (array, leaf.low, leaf.high))
                raise SpaceError(f"{leaf.label} holds {value}, outside its range, {low} to {high}")

    def _check_goals(self, observation: Any, reward: Any, info: Any) -> None:
        """Hindsight computes rewards in batches, and they must be those of `step`."""
        if (compute := attribute(self.env, "compute_reward", None)) is None:
            return
        if isinstance(observation, dict) and {"achieved_goal", "desired_goal"} <= set(observation):
            goals = (np.array([observation[f"{key}_goal"]] * 2) for key in ("achieved", "desired"))
            rewards = compute(*goals, np.array([info] * 2))
            if np.shape(rewards) != (2,) or not np.allclose(rewards, reward):
                raise SpaceError(
                    f"step gave the reward {reward}, but for a batch of two such goals "
                    f"compute_reward gave {rewards!r:.60}"
                )


def _advice(spaces: Spaces) -> Iterator[str]:
    for leaf in spaces.observation.leaves:
        if leaf.is_image and sorted(leaf.shape)[1] < _LEAST_SIDE:
            yield f"{leaf.label} is an image under 36×36, which is too small for the Nature CNN."
        elif len(leaf.shape) == 3 and not (leaf.is_image or leaf.discrete):
            yield f"{leaf.label} has three axes, but only uint8 from 0 to 255 counts as an image."
    for leaf in spaces.action.leaves:
        if leaf.discrete:
            continue
        if not is_bounded(leaf.low, leaf.high).all():
            yield f"{leaf.label} is unbounded, but SAC, TD3 and DDPG need finite bounds."
        elif (leaf.low != -1).any() or (leaf.high != 1).any():
            yield f"{leaf.label} is best rescaled to range from -1 to 1, as new policies do."
