"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.experience.replay import draws
from rollwright.experience.replay.goals import ACHIEVED, DESIRED, Goals
from rollwright.experience.replay.parts import Part
from rollwright.experience.transition import Transition
from rollwright.settings import checks
from rollwright.settings.declaration import setting


def _strategy(value: Any) -> str:
    name = str(getattr(value, "name", value)).lower()  # SB3's are members of an enumeration
    return checks.choice("goal_selection_strategy", ("future", "final", "episode"))(name)


class Hindsight(Part):
    """Pretend that some transitions were after a goal that their episode did achieve.

    Observations must be a Dict with `achieved_goal` and `desired_goal`.
    """

    name = "hindsight"

    n_sampled_goal: int = setting(4, checks.count(0), "relabelled transitions for each real one")
    goal_selection_strategy: str = setting("future", _strategy, "future, final or episode")
    compute_reward: Callable[..., Any] | None = setting(
        None, checks.optional(checks.function), "in place of the environment's; takes NumPy arrays"
    )


def new_goals(
    hindsight: Hindsight,
    before: Int[Array, " batch"],
    after: Int[Array, " batch"],
    key: PRNGKeyArray,
) -> tuple[Bool[Array, " batch"], Int[Array, " batch"]]:
    """Which transitions get a new goal, and how many steps away each finds it.

    Their episodes have so many steps `before` and `after` them.
    """
    for_choice, for_offset = draws.words(key, 2, 2, len(after))
    chosen = draws.fraction(for_choice) > 1 / (hindsight.n_sampled_goal + 1)
    if hindsight.goal_selection_strategy == "final":
        return chosen, after
    first = 0 if hindsight.goal_selection_strategy == "future" else -before
    return chosen, first + draws.below(after + 1 - first, for_offset)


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
