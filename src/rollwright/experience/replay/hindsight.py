"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.experience.replay.goals import ACHIEVED, DESIRED, Goals
from rollwright.experience.replay.parts import Part
from rollwright.experience.transition import Transition
from rollwright.settings import checks
from rollwright.settings.declaration import setting


def _strategy(value: Any) -> str:
    name = str(getattr(value, "name", value)).lower()  # SB3's are members of an enumeration
    return checks.choice("goal_selection_strategy", ("future", "final", "episode"))(name)


class Whereabouts(NamedTuple):
    """Where sampled transitions lie in their episodes."""

    before: Int[Array, " batch"]
    after: Int[Array, " batch"]


class Hindsight(Part):
    """Pretend that some transitions were after a goal that their episode did achieve."""

    name = "hindsight"

    n_sampled_goal: int = setting(4, checks.count(0), "relabelled transitions for each real one")
    goal_selection_strategy: str = setting("future", _strategy, "future, final or episode")
    compute_reward: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "in place of the environment's; takes NumPy arrays"
    )

    def offsets(self, where: Whereabouts, key: PRNGKeyArray) -> Int[Array, " batch"]:
        """How many steps away each transition finds its new goal."""
        if self.goal_selection_strategy == "final":
            return where.after
        first = 0 if self.goal_selection_strategy == "future" else -where.before
        return jax.random.randint(key, where.after.shape, first, where.after + 1)

    def chosen(self, batch_size: int, key: PRNGKeyArray) -> Bool[Array, " batch"]:
        """Which transitions are relabelled."""
        return jax.random.bernoulli(key, 1 - 1 / (self.n_sampled_goal + 1), (batch_size,))


def relabelled(rows: Transition, goal: Any, goals: Goals) -> Transition:
    """The transitions as they would have been under another goal."""
    reward, terminated = goals.judge(rows.next_observation[ACHIEVED], goal, rows.extras)
    terminated = rows.terminated if terminated is None else terminated
    return rows._replace(
        observation={**rows.observation, DESIRED: goal},
        reward=reward,
        next_observation={**rows.next_observation, DESIRED: goal},
        terminated=terminated,
        truncated=jnp.where(terminated, rows.truncated, rows.ended),
    )
