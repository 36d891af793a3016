"""Atari games, under the protocol of Mnih et al. (2015), or Dopamine's."""

import re
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rollwright.envs import limits
from rollwright.envs.host.base import LIFE_LOST, RAW_REWARD
from rollwright.errors import SettingError, import_extra
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_REPEAT, _MOST_STEPS = 4, 27_000
_STICKINESS = {"classic": 0.0, "dopamine": 0.25}


def looks_like_atari(env_id: str) -> bool:
    """Whether ale-py would be the one to know this id."""
    return bool(re.fullmatch(r"ALE/.*|\w+NoFrameskip-v[04]", env_id))


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")


def protocol_of(env_id: str, env_kwargs: dict[str, Any]) -> str | None:
    """The protocol that an id is played under; None for the bare emulator."""
    usual = "dopamine" if "ALE/" in env_id else "classic"
    chosen = env_kwargs.get("protocol", None if env_kwargs.get("obs_type") == "ram" else usual)
    known = checks.optional(checks.choice("Atari protocol", list(_STICKINESS)))
    return checked("protocol", chosen, known)


def make(
    spec: EnvSpec, make_bare: Callable[..., Any], options: dict[str, Any]
) -> gymnasium.Env[Any, Any]:
    """The game as stacks of grey 84×84 frames. Other `options` go to the emulator."""
    ale = import_extra("ale_py", spec.id, "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # or each copy prints a banner
    protocol = protocol_of(spec.id, options)
    options = {name: value for name, value in options.items() if name != "protocol"}
    if protocol is None:
        return make_bare(**options)
    if "frameskip" in options:
        raise SettingError(
            "The protocols repeat actions themselves. frameskip needs protocol=None."
        )
    import_extra("cv2", spec.id, "atari")
    depth = checked("frame_stack", options.pop("frame_stack", 4), limits.FRAMES)
    limit = checked(
        "max_episode_steps", options.pop("max_episode_steps", _MOST_STEPS), checks.count()
    )
    is_classic = protocol == "classic"
    lives = "terminal_on_life_loss"
    counts_lives = checked(lives, options.pop(lives, is_classic), checks.flag)
    emulator = {
        "frameskip": 1,
        "obs_type": "ram",  # the cheapest, since the preprocessing reads the screen by itself
        "repeat_action_probability": _STICKINESS[protocol],
        "max_num_frames_per_episode": 2 * _REPEAT * limit + 100,  # ours comes first
    }
    env: Any = gymnasium.Wrapper(make_bare(**emulator | options))
    env.observation_space = Box(0, 255, env.unwrapped.ale.getScreenDims(), np.uint8)
    env = AtariPreprocessing(env, noop_max=30 * is_classic, frame_skip=_REPEAT)
    env = FrameStackObservation(Rules(env, is_classic, limit, counts_lives), depth)
    env.metadata = {**env.metadata, "render_fps": 60 / _REPEAT}
    return env


class Rules(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Bounds rewards, and tells the collector the true score and of lost lives.

    A lost life resets nothing, so training and evaluation play the same whole games.
    """

    def __init__(self, env: Any, is_classic: bool, limit: int, counts_lives: bool) -> None:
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
        info[RAW_REWARD] = reward = float(reward)
        if self._counts_lives and 0 < info["lives"] < self._lives and not (terminated or truncated):
            info[LIFE_LOST] = True
        self._lives = info["lives"]
        bounded = np.sign(reward) if self._is_classic else min(max(reward, -1.0), 1.0)
        return observation, bounded, terminated, truncated, info
