"""Swing a pendulum up and hold it there."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome


def wrap(angle: Array) -> Array:
    """The same angle in [−π, π)."""
    return (angle + math.pi) % math.tau - math.pi


class Pendulum(Twin):
    """Pendulum-v1. The state is the angle from upright and the angular velocity."""

    original = "Pendulum-v1"
    gravity = 10.0
    mass = 1.0
    length = 1.0
    dt = 0.05
    side_force: Array | None = None  # horizontal, on the tip
    usual_side_force = 0.5
    physics: ClassVar = {"mass": ("mass",), "length": ("length",)}

    def initial(self, key: PRNGKeyArray, x_init: float = math.pi, y_init: float = 1.0) -> Array:
        """The reset options `x_init` and `y_init` bound the angle and the angular velocity."""
        return jnp.array([x_init, y_init]) * jax.random.uniform(key, (2,), minval=-1.0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        angle, spin = state
        torque = jnp.clip(action[0], -2.0, 2.0)
        cost = wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        if self.side_force is not None:
            torque += self.side_force * self.length * jnp.cos(angle)
        from_gravity = 1.5 * self.gravity / self.length * jnp.sin(angle)
        from_torque = 3 * torque / (self.mass * self.length**2)
        spin = jnp.clip(spin + (from_gravity + from_torque) * self.dt, -8.0, 8.0)
        return Outcome(jnp.stack([angle + spin * self.dt, spin]), reward=-cost)

    def observe(self, state: Array) -> Array:
        angle, spin = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])
