"""SB3's schedules, constants and one-line functions, as values that our agents take."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from rollwright.agents.queries import tensors
from rollwright.settings.schedules import Linear

Schedule = Callable[[float], float]
"""A function of the remaining progress, which falls from 1 to 0."""

GymEnv = MaybeCallback = TensorDict = Any
"""For annotations."""

RMSpropTFLike = "rmsprop_tf_like"
"""For `optimizer_class`."""


class GoalSelectionStrategy(enum.Enum):
    """Which goals hindsight takes."""

    FUTURE, FINAL, EPISODE = range(3)


def constant_fn(val: float) -> Schedule:
    """A schedule that stays at this value."""
    return Linear(val, val)


def get_schedule_fn(value_schedule: Schedule | float) -> Schedule:
    """A schedule as it is, or a number as a schedule."""
    return value_schedule if callable(value_schedule) else constant_fn(value_schedule)


ConstantSchedule, FloatSchedule = constant_fn, get_schedule_fn
LinearSchedule = get_linear_fn = Linear


def VectorizedActionNoise(base_noise: Any, n_envs: int) -> Any:  # noqa: N802 - SB3's class
    """The noise itself, since each environment always runs its own."""
    return base_noise


def safe_mean(arr: Any) -> float:
    """The mean, which is NaN for no values."""
    return float(np.mean(arr)) if len(arr) else np.nan


def obs_as_tensor(obs: Any, device: Any = None) -> Any:
    """A copy of some observations, to give to `model.policy`."""
    return tensors(obs if isinstance(obs, dict) else np.asarray(obs))
