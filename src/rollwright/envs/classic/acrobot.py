"""Swing a two-link chain above its hinge (Sutton and Barto 1998, section 11.3)."""

import jax
import jax.numpy as jnp
from gymnasium.envs.classic_control import AcrobotEnv
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.pendulum import wrap
from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome

_GRAVITY = 9.8


class Acrobot(Twin):
    """Acrobot-v1. The state is both angles, then both angular velocities."""

    # Gymnasium keeps these on its class, where users edit them, so their values come from there.
    dt: float
    LINK_LENGTH_1: float
    LINK_LENGTH_2: float  # only drawn
    LINK_MASS_1: float
    LINK_MASS_2: float
    LINK_COM_POS_1: float
    LINK_COM_POS_2: float
    LINK_MOI: float
    MAX_VEL_1: float
    MAX_VEL_2: float
    AVAIL_TORQUE: tuple[float, ...]
    torque_noise_max: float
    book_or_nips: str

    original = "Acrobot-v1"
    original_class = AcrobotEnv
    constants = (
        *(f"LINK_{name}_{link}" for name in ("LENGTH", "MASS", "COM_POS") for link in (1, 2)),
        *("LINK_MOI", "MAX_VEL_1", "MAX_VEL_2", "AVAIL_TORQUE"),
        *("dt", "torque_noise_max", "book_or_nips"),
    )
    max_episode_steps = 500

    def initial(self, key: PRNGKeyArray, low: float = -0.1, high: float = 0.1) -> Array:
        """Each number of the state is uniform between the reset options `low` and `high`."""
        return jax.random.uniform(key, (4,), minval=low, maxval=high)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        noise = jnp.maximum(self.torque_noise_max, 0) * jax.random.uniform(key, minval=-1.0)
        torque = jnp.array(self.AVAIL_TORQUE, float)[action] + noise

        def stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = self._rates(state + reach * slope, torque)
            return slope, slope

        # Fourth-order Runge–Kutta, as a loop: unrolled, XLA recomputes each stage many times.
        reaches = self.dt * jnp.array([0.0, 0.5, 0.5, 1.0])
        first, second, third, fourth = jax.lax.scan(stage, jnp.zeros(4), reaches)[1]
        moved = state + self.dt / 6 * (first + 2 * second + 2 * third + fourth)
        limits = jnp.array([self.MAX_VEL_1, self.MAX_VEL_2])
        state = jnp.concatenate([wrap(moved[:2]), jnp.clip(moved[2:], -limits, limits)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return Outcome(state, reward=jnp.where(above, 0.0, -1.0), terminated=above)

    def observe(self, state: Array) -> Array:
        upper, lower, upper_spin, lower_spin = state
        angles = [jnp.cos(upper), jnp.sin(upper), jnp.cos(lower), jnp.sin(lower)]
        return jnp.stack([*angles, upper_spin, lower_spin])

    def _rates(self, state: Array, torque: Array) -> Array:
        """The equations of motion."""
        upper, lower, upper_spin, lower_spin = state
        length, lower_moment = self.LINK_LENGTH_1, self.LINK_MASS_2 * self.LINK_COM_POS_2
        upper_moment = self.LINK_MASS_1 * self.LINK_COM_POS_1 + self.LINK_MASS_2 * length
        lower_inertia = lower_moment * self.LINK_COM_POS_2 + self.LINK_MOI
        upper_inertia = (
            self.LINK_MASS_1 * self.LINK_COM_POS_1**2 + self.LINK_MASS_2 * length**2 + self.LINK_MOI
        )
        sin, cos = lower_moment * length * jnp.sin(lower), lower_moment * length * jnp.cos(lower)
        inertia, coupling = upper_inertia + lower_inertia + 2 * cos, lower_inertia + cos
        lower_load = lower_moment * _GRAVITY * jnp.sin(upper + lower)
        whirl = sin * lower_spin * (lower_spin + 2 * upper_spin)
        upper_load = upper_moment * _GRAVITY * jnp.sin(upper) + lower_load - whirl
        drive = torque + coupling / inertia * upper_load - lower_load
        if self.book_or_nips != "nips":  # the paper of 1996 lacks this term
            drive -= sin * upper_spin**2
        lower_rate = drive / (lower_inertia - coupling**2 / inertia)
        upper_rate = -(coupling * lower_rate + upper_load) / inertia
        return jnp.stack([upper_spin, lower_spin, upper_rate, lower_rate])
