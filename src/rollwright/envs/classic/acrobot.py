"""Swing a two-link chain above its hinge (Sutton and Barto 1998, section 11.3)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.pendulum import wrap
from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome

_GRAVITY = 9.8
_DT = 0.2


class Acrobot(Twin):
    """Acrobot-v1. The state is both angles, then both angular velocities."""

    original = "Acrobot-v1"

    def initial(self, key: PRNGKeyArray, low: float = -0.1, high: float = 0.1) -> Array:
        """Each number of the state is uniform between the reset options `low` and `high`."""
        return jax.random.uniform(key, (4,), minval=low, maxval=high)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        torque = action - 1.0

        def stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = _rates(state + reach * slope, torque)
            return slope, slope

        # Fourth-order Runge–Kutta, as a loop: unrolled, XLA recomputes each stage many times.
        reaches = jnp.array([0.0, _DT / 2, _DT / 2, _DT])
        first, second, third, fourth = jax.lax.scan(stage, jnp.zeros(4), reaches)[1]
        moved = state + _DT / 6 * (first + 2 * second + 2 * third + fourth)
        limits = jnp.array([4 * math.pi, 9 * math.pi])
        state = jnp.concatenate([wrap(moved[:2]), jnp.clip(moved[2:], -limits, limits)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return Outcome(state, reward=jnp.where(above, 0.0, -1.0), terminated=above)

    def observe(self, state: Array) -> Array:
        upper, lower, upper_spin, lower_spin = state
        angles = [jnp.cos(upper), jnp.sin(upper), jnp.cos(lower), jnp.sin(lower)]
        return jnp.stack([*angles, upper_spin, lower_spin])


def _rates(state: Array, torque: Array) -> Array:
    """The equations of motion for unit masses, lengths and inertias, centred at mid-link."""
    upper, lower, upper_spin, lower_spin = state
    sin, cos = jnp.sin(lower), jnp.cos(lower)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower_load = 0.5 * _GRAVITY * jnp.sin(upper + lower)
    whirl = 0.5 * sin * lower_spin * (lower_spin + 2 * upper_spin)
    upper_load = 1.5 * _GRAVITY * jnp.sin(upper) + lower_load - whirl
    drive = torque + coupling / inertia * upper_load - 0.5 * sin * upper_spin**2 - lower_load
    lower_rate = drive / (1.25 - coupling**2 / inertia)
    upper_rate = -(coupling * lower_rate + upper_load) / inertia
    return jnp.stack([upper_spin, lower_spin, upper_rate, lower_rate])
