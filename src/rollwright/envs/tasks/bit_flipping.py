"""The sparse-reward task of Andrychowicz et al. (2017)."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Bool, PRNGKeyArray

from rollwright.envs import limits
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.settings.declaration import checked


class BitFlipping(CompiledEnv):
    """Flip one bit a step to turn a random string into another, within `n_bits` steps.

    Every step costs 1, but for the one that gets there. The state is both strings.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's

    def __init__(self, n_bits: int = 15) -> None:
        super().__init__()
        self._n_bits = self.max_episode_steps = n_bits = checked("n_bits", n_bits, limits.OPTIONS)
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(n_bits) for name in names})
        self.action_space = spaces.Discrete(n_bits)

    def initial(self, key: PRNGKeyArray) -> Bool[Array, "2 bits"]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self._n_bits))
        return jnp.stack([bits, goal.at[0].set(goal[0] ^ (bits == goal).all())])

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        state = state.at[0, action].set(~state[0, action])
        done = self.compute_terminated(state[0], state[1], {})
        return Outcome(state, done - 1.0, done, info={"is_success": done})

    def observe(self, state: Array) -> dict[str, Array]:
        return {"observation": state[0], "achieved_goal": state[0], "desired_goal": state[1]}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """The reward of a step that ends at `achieved_goal`."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """Whether such a step ends the episode."""
        return (achieved_goal == desired_goal).all(-1)
