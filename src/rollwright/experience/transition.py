"""The values that pass between an environment, a policy and a learner."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.maths.layout import Spaces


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
    """`record_info` values, `action_mask`, `next_action_mask`, and what the policy attached."""

    @property
    def ended(self) -> Bool[Array, "*batch"]:
        """Whether the next step belongs to another episode."""
        return self.terminated | self.truncated

    def by_leaf(self, spaces: Spaces) -> "Transition":
        """With the observations and the action as lists of leaves, for storage."""
        return self._replace(
            observation=spaces.observation.split(self.observation),
            action=spaces.action.split(self.action),
            next_observation=spaces.observation.split(self.next_observation),
        )

    def nested(self, spaces: Spaces) -> "Transition":
        """Undo `by_leaf`."""
        return self._replace(
            observation=spaces.observation.join(self.observation),
            action=spaces.action.join(self.action),
            next_observation=spaces.observation.join(self.next_observation),
        )


class Batch(NamedTuple):
    """Transitions sampled from replay. Each spans up to `n_steps` steps of one episode."""

    observation: Any
    action: Any
    reward: Float[Array, " batch"]
    """The discounted sum over those steps."""
    next_observation: Any
    terminated: Bool[Array, " batch"]
    truncated: Bool[Array, " batch"]
    extras: dict[str, Any]
    """Of the first step; but `next_action_mask` goes with `next_observation`."""
    discount: Float[Array, " batch"]
    """γᵐ after m steps, or 0 after a termination: a target is `reward + discount * value`."""
    weight: Float[Array, " batch"]
    """In the loss, to undo the bias of prioritised sampling."""
    slot: Int[Array, " batch"]


class Situation(NamedTuple):
    """What a policy knows when it acts in one environment."""

    observation: Any
    action_mask: Bool[Array, " options"] | None
    memory: Any
    deterministic: bool
    rollout_key: PRNGKeyArray
    """A key that stays the same until the next update, for noise that lasts."""
    rollout_step: Int[Array, ""]
    """Steps since the last update."""
    progress: Float[Array, ""]
    """The share of training that is done at the next update."""
    warming_up: Bool[Array, ""]
    """Whether this is one of a replay learner's first `learning_starts` steps of training."""

    def lasting_key(self, period: int) -> PRNGKeyArray:
        """A key that changes at each update, and also every `period` steps if that is positive."""
        return jax.random.fold_in(
            self.rollout_key, self.rollout_step // period if period > 0 else 0
        )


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
