"""Scoring episodes, and what wrappers and other libraries' vectors hide of their steps."""

import copy
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing

from rollwright.envs.base import RAW_REWARD, Info, StepResult
from rollwright.envs.host.seeding import seed_sources
from rollwright.envs.host.wrappers import (
    Hook,
    attribute,
    is_compiled,
    layers_of,
    local_envs,
    visit_workers,
)
from rollwright.envs.values import Array, read_scalar

_PLAIN_STEPS = {
    kind.step for kind in (gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
}
_NUMBERS = (float, int, np.floating)
_KEEP_REWARDS = {"TimeLimit", "Monitor", "RecordEpisodeStatistics", "FrameStackObservation"}


class Scores:
    """The return and the length so far of each environment's episode, in raw rewards."""

    def __init__(self, n_envs: int) -> None:
        # Plain lists: for the few environments that Python can step, they beat NumPy's overhead.
        self.returns, self.lengths = [0.0] * n_envs, [0] * n_envs

    def add(self, result: StepResult, ended: Array) -> list[int]:
        """Count a step, and list the environments whose episodes, not just lives, it `ended`."""
        rewards = result.reward if result.raw_reward is None else result.raw_reward
        idle, lost = result.idle, result.life_lost
        returns, lengths = self.returns, self.lengths
        for env, reward in enumerate(rewards.tolist()):
            if idle is None or not idle[env]:
                returns[env] += reward
                lengths[env] += 1
        if True not in ended.tolist():
            return []
        return list((ended if lost is None else ended & ~lost).nonzero()[0].tolist())

    def finish(self, env: int, info: Info) -> tuple[float, int]:
        """An episode's return and length. A monitor's, in its last info, come first."""
        reward, length = self.returns[env], self.lengths[env]
        self.returns[env] = self.lengths[env] = 0
        monitored = info.get("episode")
        if isinstance(monitored, dict) and {"r", "l"} <= monitored.keys():
            reward, length = monitored["r"], monitored["l"]
        return float(reward), int(length)


class RewardTap:
    """Adds up what an inner layer pays, however often the wrappers step it.

    The layer is hooked only during `call`, so the user's environment stays as it was.
    """

    def __init__(self, layer: Any, method: str) -> None:
        self._hook = Hook(layer, method, self._step)
        self._paid: list[Any] = []

    @classmethod
    def beneath(cls, env: Any) -> "RewardTap | None":
        """For an environment or a vector; None if no wrapper could change its rewards."""
        *wrappers, scored = _down_to_the_task(layers_of(env))
        kinds: list[Any] = [type(wrapper) for wrapper in wrappers]
        if all(kind.step in _PLAIN_STEPS or kind.__name__ in _KEEP_REWARDS for kind in kinds):
            return None
        return cls(scored, "step_wait" if hasattr(scored, "step_wait") else "step")

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the outermost `step`; or its `reset`, in which some wrappers take steps."""
        self._hook.install()
        try:
            return method(*args, **kwargs)
        finally:
            self._hook.remove()

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        reward = result[1]
        self._paid.append(reward.copy() if type(reward) is np.ndarray else reward)
        return result

    def take(self, otherwise: Any) -> Any:
        """What was paid since the last time, if that is as many numbers as `otherwise` holds.

        It is not where a wrapper makes the reward, as out of a vector of objectives.
        """
        paid, self._paid = self._paid, []
        if len(paid) == 1 and isinstance(paid[0], _NUMBERS) and math.isfinite(paid[0]):
            return paid[0]
        if (
            len(paid) == 1
            and type(otherwise) is np.ndarray
            and np.shape(paid[0]) == otherwise.shape
        ):
            return np.asarray(paid[0], float)
        try:
            total = np.array(paid, float).reshape(len(paid), *np.shape(otherwise)).sum(0)
        except (TypeError, ValueError):
            return otherwise
        return total if paid and np.isfinite(total).all() else otherwise


def _down_to_the_task(layers: list[Any]) -> list[Any]:
    """Leave out those within what `gymnasium.make` gave, which define the task."""
    made = [index for index, layer in enumerate(layers) if isinstance(layer, OrderEnforcing)]
    if not made:
        return layers
    index, registration = made[0], gymnasium.registry.get(getattr(layers[-1].spec, "id", ""))
    added = () if registration is None else registration.additional_wrappers
    for name in ("TimeLimit", *(wrapper.name for wrapper in added)):
        if index and type(layers[index - 1]).__name__ == name:
            index -= 1
    return layers[: index + 1]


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
