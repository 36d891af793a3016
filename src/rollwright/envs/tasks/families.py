"""Tasks that come in families: `sample_task` gives another member."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked


class Bandit(CompiledEnv):
    """An episode is one pull of an arm, which pays 1 with that arm's chance, and otherwise 0.

    In the family, every chance is uniform from 0 to 1. Without `chances`, they rise evenly.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, chances: Sequence[float] | Array | None = None, arms: int = 5) -> None:
        super().__init__()
        arms = checked("arms", arms, checks.count())
        evenly = np.arange(1, arms + 1) / (arms + 1)
        self.chances = jnp.asarray(evenly if chances is None else chances, jnp.float32)
        if self.chances.ndim != 1 or (chances is not None and arms not in (5, len(self.chances))):
            raise SettingError(f"chances must be one number for each arm, got {chances}.")
        self.action_space = spaces.Discrete(len(self.chances))

    def sample_task(self, key: PRNGKeyArray) -> "Bandit":
        return self.given({"chances": jax.random.uniform(key, self.chances.shape)})

    def initial(self, key: PRNGKeyArray) -> None:
        return None

    def advance(self, state: None, action: Array, key: PRNGKeyArray) -> Outcome:
        return Outcome(None, jax.random.uniform(key) < self.chances[action], terminated=True)

    def observe(self, state: None) -> Array:
        return jnp.zeros(1)


class PointNavigation(CompiledEnv):
    """Steer a point from the origin to a goal that it cannot see, by up to 0.1 a step on each axis.

    Each of 20 steps costs the distance that is left. In the family, goals lie on the upper half
    of the unit circle.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 20

    def __init__(self, goal: Any = (0.0, 1.0), render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.goal = jnp.asarray(goal, jnp.float32)
        if self.goal.shape != (2,):
            raise SettingError(f"goal must be two numbers, got {goal}.")

    def sample_task(self, key: PRNGKeyArray) -> "PointNavigation":
        angle = jax.random.uniform(key, maxval=np.pi)
        return self.given({"goal": jnp.stack([jnp.cos(angle), jnp.sin(angle)])})

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.zeros(2)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        position = jnp.clip(state + 0.1 * action, -2, 2)
        return Outcome(position, -jnp.linalg.norm(position - self.goal))

    def observe(self, state: Array) -> Array:
        return state

    def draw(self, state: Any) -> Any:
        y, x = np.mgrid[1.5:-1.5:256j, -1.5:1.5:256j]
        picture = np.full((256, 256, 3), 245, np.uint8)
        picture[(np.abs(np.hypot(x, y) - 1) < 0.01) & (y >= 0)] = 190
        for centre, radius, colour in ((self.goal, 0.1, (90, 170, 100)), (state, 0.06, 40)):
            picture[np.hypot(x - float(centre[0]), y - float(centre[1])) < radius] = colour
        return picture
