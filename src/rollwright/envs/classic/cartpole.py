"""Balance a pole on a cart (Barto, Sutton and Anderson 1983)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome


class CartPole(Twin):
    """CartPole-v1. The state is position, velocity, angle and angular velocity."""

    original = "CartPole-v1"
    gravity = 9.8
    masscart = 1.0
    masspole = 0.1
    length = 0.5  # from the hinge to the pole's middle
    force_mag = 10.0
    tau = 0.02
    side_force: Array | None = None  # horizontal, on the pole's middle
    usual_side_force = 0.1  # above 0.2, no lean within the limit can hold against it
    physics: ClassVar = {"mass": ("masscart", "masspole"), "length": ("length",)}

    def initial(self, key: PRNGKeyArray, low: float = -0.05, high: float = 0.05) -> Array:
        """Each number of the state is uniform between the reset options `low` and `high`."""
        return jax.random.uniform(key, (4,), minval=low, maxval=high)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass, moment = self.masscart + self.masspole, self.masspole * self.length
        force = jnp.where(action == 1, self.force_mag, -self.force_mag)
        tipping = self.gravity * sin
        if self.side_force is not None:
            force, tipping = (
                force + self.side_force,
                tipping + self.side_force * cos / self.masspole,
            )
        push = (force + moment * spin**2 * sin) / mass
        inertia = self.length * (4 / 3 - self.masspole * cos**2 / mass)
        spin_rate = (tipping - cos * push) / inertia
        acceleration = push - moment * spin_rate * cos / mass
        state = state + self.tau * jnp.stack([velocity, acceleration, spin, spin_rate])
        fallen = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > math.radians(12))
        return Outcome(state, reward=1.0, terminated=fallen)
