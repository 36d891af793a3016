"""Rock an underpowered car up a hill (Moore 1990)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome

_LEFT_WALL = -1.2


class MountainCar(Twin):
    """MountainCar-v0. The state is position and velocity."""

    original = "MountainCar-v0"

    def initial(self, key: PRNGKeyArray, low: float = -0.6, high: float = -0.4) -> Array:
        """At rest, somewhere between the reset options `low` and `high`."""
        return jnp.stack([jax.random.uniform(key, minval=low, maxval=high), 0.0])

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        state, arrived = _drive(state, 0.001 * (action - 1), goal=0.5)
        return Outcome(state, reward=-1.0, terminated=arrived)


class MountainCarContinuous(MountainCar):
    """MountainCarContinuous-v0: pays 100 at the goal, and charges for the throttle."""

    original = "MountainCarContinuous-v0"

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        state, arrived = _drive(state, 0.0015 * jnp.clip(action[0], -1.0, 1.0), goal=0.45)
        return Outcome(state, reward=100.0 * arrived - 0.1 * action[0] ** 2, terminated=arrived)


def _drive(state: Array, push: Array, *, goal: float) -> tuple[Array, Array]:
    position, velocity = state
    velocity = jnp.clip(velocity + push - 0.0025 * jnp.cos(3 * position), -0.07, 0.07)
    position = jnp.clip(position + velocity, _LEFT_WALL, 0.6)
    velocity = jnp.where(position <= _LEFT_WALL, jnp.maximum(velocity, 0.0), velocity)
    return jnp.stack([position, velocity]), (position >= goal) & (velocity >= 0)
