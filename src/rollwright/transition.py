"""The values that pass between an environment, a policy and a learner."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.maths.layout import Spaces
from rollwright.team import PRESENT


class Transition(NamedTuple):
    """One step, or a batch of them. Observations and actions are nested like their spaces."""

    observation: Any
    """What the policy acted on."""
    action: Any
    """As the policy drew it. The environment got it clipped to its bounds."""
    reward: Float[Array, "*batch"]
    """Raw, until it reaches a learner."""
    next_observation: Any
    """The true successor, from before any reset."""
    terminated: Bool[Array, "*batch"]
    """Whether the episode ended for good, so that nothing is bootstrapped."""
    truncated: Bool[Array, "*batch"]
    """Whether the episode was cut short, as by a time limit."""
    extras: dict[str, Any]
    """`record_info` values, `action_mask`, `next_action_mask`, and what the policy attached."""

    @property
    def ended(self) -> Bool[Array, "*batch"]:
        """Whether the next step belongs to another episode."""
        return self.terminated | self.truncated

    @property
    def is_present(self) -> Bool[Array, "*batch"] | None:
        """Under MAPPO, False where the player is absent, and its row only stands in. Else None."""
        return self.extras.get(PRESENT)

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
    """Of the first step."""
    action: Any
    """Of the first step."""
    reward: Float[Array, " batch"]
    """The discounted sum over those steps."""
    next_observation: Any
    """The true successor of the last step."""
    terminated: Bool[Array, " batch"]
    """Of the last step."""
    truncated: Bool[Array, " batch"]
    """Of the last step."""
    extras: dict[str, Any]
    """Of the first step; but `next_action_mask` goes with `next_observation`."""
    discount: Float[Array, " batch"]
    """γᵐ after m steps, or 0 after a termination: a target is `reward + discount * value`."""
    weight: Float[Array, " batch"]
    """In the loss, to undo the bias of prioritised sampling."""
    slot: Int[Array, " batch"]
    """Where the replay holds the first step."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A batch has no {name!r}. It has: {', '.join(self._fields)}.")


class Situation(NamedTuple):
    """What a policy knows when it acts in one environment."""

    observation: Any
    """Nested like its space, and normalised if the agent normalises."""
    action_mask: Bool[Array, " options"] | None
    """Which options are legal, if the environment says."""
    memory: Any
    """What the last `Decision` left, or `initial_memory` at an episode's start."""
    deterministic: bool
    """Whether the policy should leave its exploration out."""
    rollout_key: PRNGKeyArray
    """A key that stays the same until the next update, for noise that lasts."""
    rollout_step: Int[Array, ""]
    """Steps since the last update."""
    progress: Float[Array, ""]
    """The share of training that is done at the next update."""
    warming_up: Bool[Array, ""]
    """Whether this is one of a replay learner's first `learning_starts` steps of training."""
    env_index: Int[ArrayLike, ""] = 0
    """Which environment this is."""
    n_envs: int = 1
    """How many act at once."""

    def lasting_key(self, period: int) -> PRNGKeyArray:
        """A key that changes at each update, and also every `period` steps if that is positive."""
        return jax.random.fold_in(
            self.rollout_key, self.rollout_step // period if period > 0 else 0
        )


class Decision(NamedTuple):
    """A policy's action, its next memory, and anything to keep with the transition."""

    action: Any
    """Nested like the action space. The collector clips it to the bounds."""
    memory: Any = None
    """What the next `Situation` of this episode will hold."""
    extras: Mapping[str, Any] = {}
    """Arrays that arrive in the transition's `extras`."""


class Episode(NamedTuple):
    """A finished episode."""

    step: int
    """The total count of steps when it ended."""
    env: int
    """The index of its environment."""
    reward: float
    """The sum of its raw rewards."""
    length: int
    """In steps."""
    info: Mapping[str, float]
    """The logged numbers of its last info."""
