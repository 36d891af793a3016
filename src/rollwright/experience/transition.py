"""The values that pass between an environment, a policy and a learner."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Transition(NamedTuple):
    """One step, or a batch of them. Observations and actions are nested like their spaces."""

    observation: Any
    action: Any
    """As the policy drew it. The environment got it clipped to its bounds."""
    reward: Float[Array, "*batch"]
    next_observation: Any
    """The true successor, from before any reset."""
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]
    extras: dict[str, Any]
    """`record_info` values, the `action_mask`, and whatever the policy attached."""

    @property
    def ended(self) -> Bool[Array, "*batch"]:
        """Whether the next step belongs to another episode."""
        return self.terminated | self.truncated


class Situation(NamedTuple):
    """What a policy knows when it acts in one environment."""

    observation: Any
    action_mask: Bool[Array, " options"] | None
    memory: Any
    deterministic: bool
    rollout_step: Int[Array, ""]
    """Steps since the last update."""
    rollout_key: PRNGKeyArray
    """A key that stays the same until the next update, for noise that lasts."""


class Decision(NamedTuple):
    """A policy's action, its next memory, and anything to keep with the transition."""

    action: Any
    memory: Any = None
    extras: Mapping[str, Any] = {}


class Episode(NamedTuple):
    """A finished episode."""

    step: int
    """The total count of steps when it ended."""
    env: int
    reward: float
    """The sum of its raw rewards."""
    length: int
    info: Mapping[str, float]
    """The logged numbers of its last info."""
