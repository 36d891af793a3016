"""The interface of PPO's surrogate objectives."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from rollwright.errors import SettingError
from rollwright.learners.hooks import call_hook
from rollwright.maths.distributions import FlatAction, Joint
from rollwright.maths.layout import Layout
from rollwright.settings.schedules import Tunable


class Sample(NamedTuple):
    """What an objective knows of each transition in a minibatch."""

    ratio: Float[Array, "*batch"]
    """r: the new policy's probability of the action over the old one's."""
    advantage: Float[Array, "*batch"]
    """A, standardised unless `normalize_advantage` is off."""
    kl: Float[Array, "*batch"]
    """K: the exact KL(old ‖ new) in this state, or the objective's other `distance`."""
    progress: ArrayLike = 0.0
    """The share of training that is done, rising from 0 to 1."""
    low: ArrayLike = 0.8
    """The ratio's lower bound: 1 − `clip_range`, unless the objective sets its own."""
    high: ArrayLike = 1.2
    """The ratio's upper bound."""
    penalty: ArrayLike = 1.0
    """β, as the objective's `next_penalty` last set it."""

    @property
    def gain(self) -> Float[Array, "*batch"]:
        """rA, the plain importance-weighted objective."""
        return self.ratio * self.advantage


class Objective(Tunable, abc.ABC):
    """A per-sample value to maximise. Only `__call__` must be written."""

    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, sample: Sample) -> Float[Array, "*batch"]:
        """J for each sample."""

    def triggered(self, sample: Sample) -> Bool[Array, "*batch"]:
        """The event that `train/clip_fraction` counts."""
        return (sample.ratio < sample.low) | (sample.ratio > sample.high)

    def bounds(self, old: Joint, action: FlatAction, clip_range: ArrayLike) -> tuple[Any, Any]:
        """Each sample's `low` and `high`, worked out once a rollout."""
        return 1 - clip_range, 1 + clip_range

    def divergence(self, old: Joint, new: Joint) -> Float[Array, "*batch"]:
        """Each sample's `kl`."""
        return old.kl(new)

    def next_penalty(self, sample: Sample) -> Float[Array, ""] | None:
        """The `penalty` for the next update, given the whole rollout after this one."""
        return None

    def refuse_unfit(self, actions: Layout) -> None:
        """Raise if this objective makes no sense for these actions."""

    def describe(self) -> dict[str, Any] | None:
        is_ours = type(self).__module__.startswith("rollwright.")
        return {"name": self.name, **self.values()} if is_ours else None


class FromFunction(Objective):
    """A user's `f(sample)`."""

    function: Callable[[Sample], Array]

    def __call__(self, sample: Sample) -> Array:
        value = jnp.asarray(call_hook("objective", self.function, sample))
        if value.shape != sample.ratio.shape:
            raise SettingError(
                f"objective must give one value for each sample, of shape {sample.ratio.shape}, "
                f"but gave shape {value.shape}."
            )
        return value
