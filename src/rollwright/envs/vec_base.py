"""The interface of SB3's `VecEnv`, which ours, its wrappers and users' own vectors share."""

import abc
import copy
import math
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from rollwright.envs.base import Options
from rollwright.envs.values import Array
from rollwright.envs.window import Window
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked

Indices = int | Iterable[int] | None
Step = tuple[Any, Array, Array, list[dict[str, Any]]]
"""Observations, rewards, dones and infos."""

_LOOKED_FOR = ("VecEnv", "VecEnvWrapper", "VecNormalize", "VecMonitor", "VecTransposeImage")
"""The classes that SB3's functions tell apart with `isinstance`."""


class BaseVecEnv(abc.ABC):
    """Environments that are stepped together, and reset by themselves."""

    num_envs: int
    """How many environments there are."""
    observation_space: Space[Any]
    """Of one environment."""
    action_space: Space[Any]
    """Of one environment."""
    render_mode: str | None
    metadata: dict[str, Any]
    reset_infos: list[dict[str, Any]]
    _seeds: Sequence[int | None]
    _window: Window | None = None

    def __init__(
        self, num_envs: int, observation_space: Space[Any], action_space: Space[Any]
    ) -> None:
        self.num_envs = num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.reset_infos = [{} for _ in range(num_envs)]
        self._reset_seeds()
        self._reset_options()
        try:
            self.render_mode = self.get_attr("render_mode")[0]
        except (AttributeError, NotImplementedError, TypeError):  # a stub
            self.render_mode = None
        self.metadata = {"render_modes": [self.render_mode] if self.render_mode else []}
        introduce_to_sb3(self)

    @abc.abstractmethod
    def reset(self) -> Any:
        """Start new episodes, and return their observations."""

    @abc.abstractmethod
    def step_async(self, actions: Any) -> None:
        """Give the actions for `step_wait`."""

    @abc.abstractmethod
    def step_wait(self) -> Step:
        """Finish the step that `step_async` began."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the environments."""

    @abc.abstractmethod
    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Read an attribute of each environment, or of those at `indices`."""

    @abc.abstractmethod
    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute of each environment, or of those at `indices`."""

    @abc.abstractmethod
    def env_method(
        self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each environment, or of those at `indices`."""

    @abc.abstractmethod
    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each environment, or each at `indices`, lies in such a wrapper."""

    def step(self, actions: Any) -> Step:
        """Take one action in each, and give observations, rewards, dones and infos.

        Finished episodes are reset at once, and leave their `terminal_observation` in the info.
        """
        self.step_async(actions)
        return self.step_wait()

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has this attribute."""
        try:
            self.get_attr(attr_name)
        except AttributeError:
            return False
        return True

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Seed the next reset, and return each environment's seed. None draws from `np.random`."""
        first = checked("seed", seed, checks.optional(checks.count(0)))
        first = int(np.random.randint(2**31)) if first is None else first
        self._seeds = list(range(first, first + self.num_envs))
        return self._seeds

    def set_options(self, options: Options | Sequence[Options] = None) -> None:
        """Give the next reset its `options`: one dictionary, or one for each environment."""
        each: Any = options
        if options is None or isinstance(options, Mapping):
            each = [options or {}] * self.num_envs
        if not (
            isinstance(each, list | tuple)
            and len(each) == self.num_envs
            and all(isinstance(own, Mapping | None) for own in each)
        ):
            raise SettingError(
                f"options must be a dictionary, or a list of {self.num_envs}, got {options!r:.60}."
            )
        self._options = [copy.deepcopy(own) for own in each]

    def get_images(self) -> Sequence[Any]:
        """One frame of each environment."""
        return self.env_method("render")

    def render(self, mode: str | None = None) -> Any:
        """All frames as one tiled picture; or with `"human"`, show that in a window."""
        if mode not in (None, "human", "rgb_array", self.render_mode):
            raise SettingError(f'mode must be "human" or "rgb_array", got {mode!r}.')
        frames, mode = self.get_images(), mode or self.render_mode
        if all(isinstance(frame, np.ndarray) and frame.ndim == 3 for frame in frames):
            return self._show(tile_images(frames)) if mode == "human" else tile_images(frames)
        if frames[0] is None and (mode is None or mode != self.render_mode):
            advice = 'Make them with render_mode="rgb_array".'
            warnings.warn(f"These environments give no pictures. {advice}", stacklevel=2)
        return frames[0]

    def _show(self, picture: Array) -> None:
        try:
            window = self._window = self._window or Window((), 'render("human")')
        except SettingError as error:  # a script that ends by watching its agent should still end
            warnings.warn(str(error), stacklevel=3)
            return
        if not window.is_closed:
            window.show(picture, "rollwright")
            window.read(fps=0)
            if window.is_closed:
                window.close()

    @property
    def unwrapped(self) -> Any:
        """The vector beneath any wrappers."""
        return self

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """For SB3's wrappers: this class's name, if one of them hides an attribute of it."""
        is_hidden = already_found and hasattr(self, name)
        return f"{type(self).__module__}.{type(self).__name__}" if is_hidden else None

    def _get_indices(self, indices: Indices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        chosen = [int(indices)] if isinstance(indices, int | np.integer) else list(indices)
        if not all(index in range(-self.num_envs, self.num_envs) for index in chosen):
            raise SettingError(f"indices must be from 0 to {self.num_envs - 1}, got {chosen}.")
        return list(dict.fromkeys(int(index) % self.num_envs for index in chosen))

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def _reset_options(self) -> None:
        self._options = [{} for _ in range(self.num_envs)]


def introduce_to_sb3(env: Any) -> None:
    """If the program uses SB3, have that take our classes for its own of the same names."""
    if (sb3 := sys.modules.get("stable_baselines3.common.vec_env")) is None:
        return
    for kind in type(env).__mro__:
        name = kind.__name__.removeprefix("Base")
        if name in _LOOKED_FOR and kind.__module__.startswith("rollwright."):
            getattr(sb3, name).register(kind)


def tile_images(images: Sequence[Array]) -> Array:
    """Pictures of one size in a grid, row by row. What is left of the grid is black."""
    rows = math.ceil(math.sqrt(len(images)))
    columns = math.ceil(len(images) / rows)
    cells = [*images, *[np.zeros_like(images[0])] * (rows * columns - len(images))]
    return np.vstack([np.hstack(cells[row * columns :][:columns]) for row in range(rows)])
