"""What another library's vector would lose of its environments, and the way to keep it."""

import copy
from collections.abc import Callable
from typing import Any

from rollwright.envs.host.base import RAW_REWARD
from rollwright.envs.host.hooks import Hook
from rollwright.envs.host.layers import attribute, is_compiled, local_envs, visit_workers
from rollwright.envs.host.scoring import RewardTap
from rollwright.envs.host.seeding import seed_sources
from rollwright.envs.values import read_scalar

_REPORTER = "_rollwright_reporter"


class Reporter:
    """Sits on one environment inside such a vector, and adds to its infos.

    It gives the reward from beneath the wrappers, and the mask that a timeout ended in. It also
    copies an episode's last observation, which the vector's reset may overwrite.
    """

    def __init__(self, env: Any, in_worker: bool) -> None:
        self._env, self._in_worker = env, in_worker
        self.tap = RewardTap.beneath(env)
        self.has_autoreset = False
        Hook(env, "step", self._step).install()
        Hook(env, "reset", self._reset).install()

    def _reset(self, reset: Callable[..., Any], /, **arguments: Any) -> Any:
        self.has_autoreset = not arguments
        if arguments.get("seed") is not None:
            seed_sources(self._env, arguments["seed"], in_worker=self._in_worker)
        return reset(**arguments) if self.tap is None else self.tap.call(reset, **arguments)

    def _step(self, step: Callable[..., Any], action: Any) -> Any:
        result = step(action) if self.tap is None else self.tap.call(step, action)
        observation, reward, terminated, truncated, info = result
        if self.tap is not None:
            info = {**info, RAW_REWARD: float(self.tap.take(read_scalar("reward", reward)))}
        self.has_autoreset = False
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), detached(info)
            if not terminated and callable(masks := attribute(self._env, "action_masks", None)):
                info["action_mask"] = copy.deepcopy(masks())
        return observation, reward, terminated, truncated, info


def add_reporters(vector: Any) -> bool:
    """Give each of a vector's environments a `Reporter`, and say whether any has raw rewards."""
    local = [_add_reporter(env, in_worker=False) for env in local_envs(vector)]
    return any(local + visit_workers(vector, _add_reporter))


def _add_reporter(env: Any, in_worker: bool = True) -> bool:
    if is_compiled(env):
        return False
    if _REPORTER not in vars(env):
        vars(env)[_REPORTER] = Reporter(env, in_worker)
    return vars(env)[_REPORTER].tap is not None


def has_autoreset(env: Any) -> bool:
    """Whether the latest call to an environment was Gymnasium's automatic reset."""
    return _REPORTER in vars(env) and vars(env)[_REPORTER].has_autoreset


def detached(info: Any) -> dict[str, Any]:
    """A copy of an episode's last info: the reset may overwrite arrays that it points to."""
    return {
        name: copy.copy(value)
        if hasattr(value, "__array__") or type(value) in (list, dict)
        else value
        for name, value in info.items()
    }
