"""Atari games, under the protocol of Mnih et al. (2015), or Dopamine's."""

import math
import re
import types
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.spaces import Box
from gymnasium.wrappers import (
    AtariPreprocessing,
    FrameStackObservation,
    ReshapeObservation,
    TransformObservation,
)

from rollwright.envs import values
from rollwright.envs.base import LIFE_LOST
from rollwright.errors import SettingError, import_extra
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, checked

_REPEAT, _MOST_STEPS, _WIDEST = 4, 27_000, 256
_STICKINESS = {"classic": 0.0, "dopamine": 0.25}


def looks_like_atari(env_id: str) -> bool:
    """Whether ale-py would be the one to know this id."""
    return bool(re.fullmatch(r"ALE/.*|\w+NoFrameskip(-v[04])?", env_id))


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")


def protocol_of(spec: EnvSpec, env_kwargs: dict[str, Any]) -> str | None:
    """The protocol that an id is played under; None for the environment as it is registered."""
    usual = "dopamine" if "ALE/" in spec.id else "classic"
    is_ram = (spec.kwargs | env_kwargs).get("obs_type") == "ram"
    chosen = env_kwargs.get("protocol", None if is_ram or spec.additional_wrappers else usual)
    if chosen is not None and is_ram:
        raise SettingError('The protocols observe the screen. obs_type="ram" needs protocol=None.')
    known = checks.optional(checks.choice("Atari protocol", list(_STICKINESS)))
    return checked("protocol", chosen, known)


def for_whole_frames(spec: EnvSpec, env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Unless they name a protocol: none, but with actions that still last for four frames."""
    if "protocol" in env_kwargs:
        return env_kwargs
    repeats = {"frameskip": _REPEAT} if spec.kwargs.get("frameskip", 1) == 1 else {}
    return {"protocol": None, **repeats, **env_kwargs}


def can_spread(spec: EnvSpec, env_kwargs: dict[str, Any]) -> bool:
    """Whether this is a game that a worker process would play just as this one does."""
    if not is_atari(spec) or spec.additional_wrappers:
        return False
    game = load_env_creator(str(spec.entry_point))
    methods = (each for each in vars(game).values() if isinstance(each, types.FunctionType))
    is_stock = all(each.__globals__["__name__"] == game.__module__ for each in methods)
    return is_stock and (spec.kwargs | env_kwargs).get("render_mode") != "human"


def make(
    spec: EnvSpec, make_bare: Callable[..., Any], options: dict[str, Any]
) -> gymnasium.Env[Any, Any]:
    """The game as stacks of square frames. Other `options` go to the emulator.

    The registration's sticky actions and frame skip hold, unless `options` name a protocol.
    """
    ale = import_extra("ale_py", spec.id, "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # or each copy prints a banner
    protocol, options = protocol_of(spec, options), dict(options)
    is_named = options.pop("protocol", None) is not None
    if protocol is None:
        return make_bare(**options)
    import_extra("cv2", spec.id, "atari")
    depth = checked("frame_stack", options.pop("frame_stack", 4), values.FRAMES)
    asked = options.pop("max_episode_steps", None), spec.max_episode_steps, _MOST_STEPS
    limit = values.episode_steps(next(each for each in asked if each is not None)) or math.inf
    is_classic = protocol == "classic"
    lives = "terminal_on_life_loss"
    counts_lives = checked(lives, options.pop(lives, is_classic), checks.flag)
    seen = options.pop("obs_type", spec.kwargs.get("obs_type", "grayscale"))
    is_grey = checked("obs_type", seen, checks.choice("obs_type", ["grayscale", "rgb"])) != "rgb"
    skip = _REPEAT if is_named or spec.kwargs.get("frameskip", 1) == 1 else spec.kwargs["frameskip"]
    skip = checked("frameskip", options.pop("frameskip", skip), _frameskip)
    side = checked("screen_size", options.pop("screen_size", 84), checks.count(most=_WIDEST))
    is_drawn = not isinstance(skip, int)  # by the emulator, from a range

    # RAM is the cheapest, since the preprocessing reads the screen by itself.
    emulator = {"obs_type": "ram", "frameskip": skip if is_drawn else 1, "max_episode_steps": -1}
    if is_named:
        emulator["repeat_action_probability"] = _STICKINESS[protocol]
    if spec.kwargs.get("max_num_frames_per_episode") == _REPEAT * _MOST_STEPS:
        emulator["max_num_frames_per_episode"] = None  # the usual limit, which ours stands for
    env: Any = gymnasium.Wrapper(make_bare(**emulator | options))
    screen = (*env.unwrapped.ale.getScreenDims(), *(() if is_grey else (3,)))
    env.observation_space = Box(0, 255, screen, np.uint8)
    repeats = 1 if is_drawn else skip
    env = AtariPreprocessing(env, 30 * is_classic, repeats, side, grayscale_obs=is_grey)
    env = _stacked(AtariProtocol(env, is_classic, limit, counts_lives), depth)
    env.metadata = {**env.metadata, "render_fps": 60 / float(np.mean(skip))}
    return env


def _frameskip(value: Any) -> int | tuple[int, ...]:
    if not isinstance(value, list | tuple):
        return int(checks.count()(value))
    ends = tuple(map(checks.count(), value))
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise Expected("a count, or a range such as [2, 5]")
    return ends


def _stacked(env: Any, depth: int) -> Any:
    """With the frames, and any colours, along the first axis."""
    height, width, *colours = env.observation_space.shape
    if not colours:
        return FrameStackObservation(env, depth)
    frames = Box(0, 255, (3, height, width), np.uint8)
    env = TransformObservation(env, lambda frame: frame.transpose(2, 0, 1), frames)
    return ReshapeObservation(FrameStackObservation(env, depth), (3 * depth, height, width))


class AtariProtocol(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Bounds rewards, and tells the collector of lost lives.

    A lost life resets nothing, so training and evaluation play the same whole games.
    """

    def __init__(self, env: Any, is_classic: bool, limit: float, counts_lives: bool) -> None:
        super().__init__(env)
        self._is_classic, self._limit, self._counts_lives = is_classic, limit, counts_lives
        meanings = env.unwrapped.get_action_meanings()
        self._fire = meanings.index("FIRE") if is_classic and "FIRE" in meanings else None
        self._lives = self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._fire is not None:
            observation, *_, info = self.env.step(self._fire)
        self._lives, self._steps = info["lives"], 0
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        truncated = truncated or self._steps >= self._limit
        reward = float(reward)
        if self._counts_lives and 0 < info["lives"] < self._lives and not (terminated or truncated):
            info[LIFE_LOST] = True
        self._lives = info["lives"]
        bounded = np.sign(reward) if self._is_classic else min(max(reward, -1.0), 1.0)
        return observation, bounded, terminated, truncated, info
