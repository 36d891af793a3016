"""Balance a pole on a cart (Barto, Sutton and Anderson 1983)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from gymnasium.envs.classic_control import CartPoleEnv
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic.twin import Twin
from rollwright.envs.compiled import Outcome


class _Derived:
    """Follows other attributes, until it is assigned itself."""

    def __init__(self, formula: Callable[[Any], float]) -> None:
        self._formula = formula

    def __get__(self, env: Any, kind: type) -> float:
        return self._formula(env or kind)


class CartPole(Twin):
    """CartPole-v1. The state is position, velocity, angle and angular velocity."""

    original = "CartPole-v1"
    original_class = CartPoleEnv
    constants = (
        *("gravity", "masscart", "masspole", "length", "total_mass", "polemass_length"),
        *("force_mag", "tau", "kinematics_integrator", "x_threshold", "theta_threshold_radians"),
    )
    max_episode_steps = 500
    gravity = 9.8
    masscart = 1.0
    masspole = 0.1
    length = 0.5  # from the hinge to the pole's middle
    total_mass = _Derived(lambda env: env.masspole + env.masscart)
    polemass_length = _Derived(lambda env: env.masspole * env.length)
    force_mag = 10.0
    tau = 0.02
    kinematics_integrator = "euler"  # anything else is semi-implicit
    x_threshold = 2.4
    theta_threshold_radians = 12 * math.tau / 360
    side_force: Array | None = None  # horizontal, on the pole's middle
    usual_side_force = 0.1  # above 0.2, no lean within the limit can hold against it
    physics: ClassVar = {
        "mass": ("masscart", "masspole", "total_mass", "polemass_length"),
        "length": ("length", "polemass_length"),
    }

    def initial(self, key: PRNGKeyArray, low: float = -0.05, high: float = 0.05) -> Array:
        """Each number of the state is uniform between the reset options `low` and `high`."""
        return jax.random.uniform(key, (4,), minval=low, maxval=high)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass, moment = self.total_mass, self.polemass_length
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
        if self.kinematics_integrator != "euler":
            velocity, spin = velocity + self.tau * acceleration, spin + self.tau * spin_rate
        state = state + self.tau * jnp.stack([velocity, acceleration, spin, spin_rate])
        is_off = jnp.abs(state[0]) > self.x_threshold
        has_fallen = jnp.abs(state[2]) > self.theta_threshold_radians
        return Outcome(state, reward=1.0, terminated=is_off | has_fallen)
