"""Two tasks that look almost alike, and ask for opposite actions."""

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_FLAG_AND_SLOPE = {"A": (0.0, 0.8), "B": (0.25, -0.8)}


class Forgetting(CompiledEnv):
    """One step: see x and the task's flag, and pay the squared distance from 0.8x (A) or −0.8x (B).

    `task` is `"A"` or `"B"`. The best return is 0. Either task's best policy scores −0.853 on
    the other.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, task: str = "A") -> None:
        super().__init__()
        task = checked("task", task, checks.choice("task", list(_FLAG_AND_SLOPE)))
        self._flag, self._slope = _FLAG_AND_SLOPE[task]

    def initial(self, key: PRNGKeyArray) -> Array:
        return jax.random.uniform(key, minval=-1.0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        return Outcome(state, -((action[0] - self._slope * state) ** 2), terminated=True)

    def observe(self, state: Array) -> Array:
        return jnp.array([state, self._flag])
