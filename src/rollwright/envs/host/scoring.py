"""Rewards from beneath the wrappers that may scale, clip or shape them."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing

from rollwright.envs.host.hooks import Hook
from rollwright.envs.host.layers import layers_of

_PLAIN_STEPS = {
    kind.step for kind in (gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
}
_NUMBERS = (float, int, np.floating)
_KEEP_REWARDS = {"TimeLimit", "Monitor", "RecordEpisodeStatistics", "FrameStackObservation"}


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
