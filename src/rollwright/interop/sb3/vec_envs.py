"""SB3's vectors, the base of their wrappers, and the ways to look through those."""

import abc
from collections.abc import Sequence
from typing import Any, TypeVar

import gymnasium
from gymnasium import Space

from rollwright.envs.base import Options
from rollwright.envs.factories import check_start_method, open_separately
from rollwright.envs.host.processes import Factory
from rollwright.envs.host.sb3 import is_vec_env
from rollwright.envs.host.wrappers import layers_of
from rollwright.envs.values import Array
from rollwright.envs.vec_base import BaseVecEnv, Indices, Step, introduce_to_sb3
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError

W = TypeVar("W")

VecEnvIndices = Indices
VecEnvObs = Array | dict[str, Array] | tuple[Array, ...]
VecEnvStepReturn = Step


class DummyVecEnv(VecEnv):
    """One environment from each function, stepped in turn in this process."""

    _stands_for_monitor = False

    def __init__(self, env_fns: Sequence[Factory]) -> None:
        super().__init__(open_separately(env_fns, "gymnasium"))
        self._batch.given = self


class SubprocVecEnv(VecEnv):
    """One environment from each function, each in a worker process.

    Workers are fresh interpreters, whatever the `start_method`, and need no `__main__` guard.
    """

    _stands_for_monitor = False

    def __init__(self, env_fns: Sequence[Factory], start_method: str | None = None) -> None:
        check_start_method(start_method)
        super().__init__(open_separately(env_fns, "subprocess"))
        self._batch.given = self


class VecEnvWrapper(BaseVecEnv):
    """Subclass it, and write `reset` and `step_wait`. All else is passed on to `venv`."""

    def __init__(
        self,
        venv: Any,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
    ) -> None:
        self.venv, self.num_envs = require_vec_env(self, venv), venv.num_envs
        self.observation_space = observation_space or venv.observation_space
        self.action_space = action_space or venv.action_space
        introduce_to_sb3(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or vars(self).get("venv") is None:
            raise AttributeError(
                f"{type(self).__name__} has no attribute {name!r}. Has it been given its venv, "
                "by super().__init__(venv)?"
            )
        return getattr(self.venv, name)

    @abc.abstractmethod
    def reset(self) -> Any:
        """Call `self.venv.reset()`, and return the observations."""

    @abc.abstractmethod
    def step_wait(self) -> Step:
        """Call `self.venv.step_wait()`, and return observations, rewards, dones and infos."""

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def set_options(self, options: Options | Sequence[Options] = None) -> None:
        self.venv.set_options(options)

    def close(self) -> None:
        self.venv.close()

    def render(self, mode: str | None = None) -> Any:
        return self.venv.render(mode)

    def get_images(self) -> Sequence[Any]:
        return self.venv.get_images()

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices=indices)

    @property
    def unwrapped(self) -> Any:
        return self.venv.unwrapped


def require_vec_env(wrapper: object, venv: Any) -> Any:
    """`venv`, if it is one."""
    if not is_vec_env(venv):
        raise SettingError(
            f"{type(wrapper).__name__} wraps a VecEnv, not {type(venv).__name__}. Make one with "
            "make_vec_env, or DummyVecEnv([lambda: env])."
        )
    return venv


def unwrap_vec_wrapper(env: Any, vec_wrapper_class: type[W]) -> W | None:
    """The outermost such wrapper of a `VecEnv`, or None."""
    wrappers = layers_of(env)[:-1]
    return next((layer for layer in wrappers if isinstance(layer, vec_wrapper_class)), None)


def is_vecenv_wrapped(env: Any, vec_wrapper_class: type) -> bool:
    """Whether a `VecEnv` lies in such a wrapper."""
    return unwrap_vec_wrapper(env, vec_wrapper_class) is not None


def unwrap_wrapper(env: gymnasium.Env[Any, Any], wrapper_class: type[W]) -> W | None:
    """The outermost such wrapper of one environment, or None."""
    return unwrap_vec_wrapper(env, wrapper_class)


def is_wrapped(env: gymnasium.Env[Any, Any], wrapper_class: type) -> bool:
    """Whether one environment lies in such a wrapper."""
    return unwrap_wrapper(env, wrapper_class) is not None
