"""Rock an underpowered car up a hill (Moore 1990)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from gymnasium.envs.classic_control import Continuous_MountainCarEnv, MountainCarEnv
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome

_TRACK = ("min_position", "max_position", "max_speed", "goal_position", "goal_velocity")


class MountainCar(Twin):
    """MountainCar-v0. The state is position and velocity."""

    original = "MountainCar-v0"
    original_class: ClassVar[Any] = MountainCarEnv
    constants: ClassVar[tuple[str, ...]] = (*_TRACK, "force", "gravity")
    max_episode_steps = 200
    min_position = -1.2
    max_position = 0.6
    max_speed = 0.07
    goal_position = 0.5
    goal_velocity = 0.0
    force = 0.001
    gravity = 0.0025

    def initial(self, key: PRNGKeyArray, low: float = -0.6, high: float = -0.4) -> Array:
        """At rest, somewhere between the reset options `low` and `high`."""
        return jnp.stack([jax.random.uniform(key, minval=low, maxval=high), 0.0])

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        state, arrived = self._drive(state, self.force * (action - 1))
        return Outcome(state, reward=-1.0, terminated=arrived)

    def _drive(self, state: Array, push: Array) -> tuple[Array, Array]:
        position, velocity = state
        velocity = velocity + push - self.gravity * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.max_speed, self.max_speed)
        position = jnp.clip(position + velocity, self.min_position, self.max_position)
        velocity = jnp.where(position <= self.min_position, jnp.maximum(velocity, 0.0), velocity)
        arrived = (position >= self.goal_position) & (velocity >= self.goal_velocity)
        return jnp.stack([position, velocity]), arrived


class MountainCarContinuous(MountainCar):
    """MountainCarContinuous-v0: pays 100 at the goal, and charges for the throttle."""

    original = "MountainCarContinuous-v0"
    original_class = Continuous_MountainCarEnv
    constants = (*_TRACK, "power", "min_action", "max_action")
    max_episode_steps = 999
    goal_position = 0.45
    power = 0.0015
    min_action = -1.0
    max_action = 1.0

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        throttle = jnp.clip(action[0], self.min_action, self.max_action)
        state, arrived = self._drive(state, self.power * throttle)
        return Outcome(state, reward=100.0 * arrived - 0.1 * action[0] ** 2, terminated=arrived)
