"""Swing a pendulum up and hold it there."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome


def wrap(angle: Array) -> Array:
    """The same angle in [−π, π)."""
    return (angle + math.pi) % math.tau - math.pi


def _alias(name: str) -> Any:
    return property(lambda env: getattr(env, name), lambda env, value: setattr(env, name, value))


class Pendulum(Twin):
    """Pendulum-v1. The state is the angle from upright and the angular velocity."""

    original = "Pendulum-v1"
    original_class = PendulumEnv
    constants = ("g", "m", "l", "dt", "max_speed", "max_torque")
    max_episode_steps = 200
    gravity = 10.0
    mass = 1.0
    length = 1.0
    g, m, l = map(_alias, ("gravity", "mass", "length"))  # noqa: E741 - Gymnasium's names
    dt = 0.05
    max_speed = 8.0
    max_torque = 2.0
    side_force: Array | None = None  # horizontal, on the tip
    usual_side_force = 0.5
    physics: ClassVar = {"mass": ("mass",), "length": ("length",)}

    def initial(self, key: PRNGKeyArray, x_init: float = math.pi, y_init: float = 1.0) -> Array:
        """The reset options `x_init` and `y_init` bound the angle and the angular velocity."""
        return jnp.array([x_init, y_init]) * jax.random.uniform(key, (2,), minval=-1.0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        angle, spin = state
        torque = jnp.clip(action[0], -self.max_torque, self.max_torque)
        cost = wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        if self.side_force is not None:
            torque += self.side_force * self.l * jnp.cos(angle)
        from_gravity = 1.5 * self.g / self.l * jnp.sin(angle)
        from_torque = 3 * torque / (self.m * self.l**2)
        spin = spin + (from_gravity + from_torque) * self.dt
        spin = jnp.clip(spin, -self.max_speed, self.max_speed)
        return Outcome(jnp.stack([angle + spin * self.dt, spin]), reward=-cost)

    def observe(self, state: Array) -> Array:
        angle, spin = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])

    def _show(self, original: Any, state: Any, action: Any) -> None:
        super()._show(original, state, action)
        limit = self.max_torque
        original.last_u = None if action is None else np.clip(action, -limit, limit)[0]
