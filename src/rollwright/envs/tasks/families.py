"""Tasks that come in families: `sample_task` gives another member."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs import values
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked


def _vector(name: str, value: Any, length: int | None, wanted: str) -> Array:
    """It may be traced, so only its shape is looked at."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        array = jnp.asarray(value, jnp.float32)
        if array.shape == (length or max(array.size, 1),):
            return array
    raise SettingError(f"{name} must be {wanted}, got {value!r:.60}.")


class Bandit(CompiledEnv):
    """An episode is one pull of an arm, which pays 1 with that arm's chance, and otherwise 0.

    In the family, every chance is uniform from 0 to 1. Without `chances`, they rise evenly over
    the `arms`, of which there are five by default.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(
        self, chances: Sequence[float] | Array | None = None, *, arms: int | None = None
    ) -> None:
        super().__init__()
        arms = checked("arms", arms, checks.optional(values.OPTIONS))
        evenly = np.linspace(0, 1, (arms or 5) + 2)[1:-1]
        given = evenly if chances is None else chances
        self.chances = _vector("chances", given, arms, "one number for each arm")
        self.action_space = spaces.Discrete(len(self.chances))

    def sample_task(self, key: PRNGKeyArray) -> "Bandit":
        """A bandit with as many arms, and random chances."""
        return self._given({"chances": jax.random.uniform(key, self.chances.shape)})

    def initial(self, key: PRNGKeyArray) -> None:
        return None

    def advance(self, state: None, action: Array, key: PRNGKeyArray) -> Outcome:
        return Outcome(None, jax.random.uniform(key) < self.chances[action], terminated=True)

    def observe(self, state: None) -> Array:
        return jnp.zeros(1)


class PointNavigation(CompiledEnv):
    """Steer a point from the origin to a `goal` that it cannot see, by up to 0.1 on each axis.

    Each of 20 steps costs the distance that is left. In the family, goals lie on the upper half
    of the unit circle.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 20

    def __init__(self, goal: Any = (0.0, 1.0), *, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.goal = _vector("goal", goal, 2, "two numbers")

    def sample_task(self, key: PRNGKeyArray) -> "PointNavigation":
        """The same task with a random goal."""
        angle = jax.random.uniform(key, maxval=np.pi)
        return self._given({"goal": jnp.stack([jnp.cos(angle), jnp.sin(angle)])})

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
