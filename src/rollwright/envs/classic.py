"""Compiled twins of Gymnasium's classic control tasks."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.classic_control import (
    AcrobotEnv,
    CartPoleEnv,
    Continuous_MountainCarEnv,
    MountainCarEnv,
    PendulumEnv,
)
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.errors import import_extra


class Twin(CompiledEnv):
    """A Gymnasium task in float32, whose state is the same vector as the original's."""

    original: ClassVar[str]
    """The id."""
    original_class: ClassVar[Any]
    constants: ClassVar[tuple[str, ...]]
    """The original's attributes that `advance` reads, under the same names. Those that a twin
    does not define are copied from the original."""

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        env = self.original_class()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = {**self.metadata, "render_fps": env.metadata["render_fps"]}
        for name in self.constants:
            if not hasattr(self, name):
                setattr(self, name, as_constant(getattr(env, name)))

    def observe(self, state: Array) -> Array:
        return state

    def draw(self, state: Any) -> Any:
        painter = _painter(self.original_class)
        vars(painter).update(self._physics(), state=np.asarray(state, np.float64))
        return paint(painter)

    def _physics(self) -> dict[str, Any]:
        return {name: as_constant(getattr(self, name)) for name in self.constants}

    def _show(self, original: Any, state: Any, action: Any) -> None:
        """Leave the original as this action would have. At an episode's start there is none."""
        original.state = np.array(state, np.float64)


def as_constant(value: Any) -> float | str | tuple[float, ...] | None:
    """An attribute in the form that twins keep it in, or None if it has none."""
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1:
        items: Any = tuple(map(as_constant, value))
        return items if all(isinstance(item, float) for item in items) else None
    if isinstance(value, int | float) or (
        getattr(value, "ndim", None) == 0 and np.asarray(value).dtype.kind in "biuf"
    ):
        return float(value)
    return value if isinstance(value, str) else None


def paint(original: Any) -> Any:
    """A frame of an original, whatever its render mode."""
    import_extra("pygame", f"Rendering {type(original).__name__}", "video")
    mode, original.render_mode = original.render_mode, original.render_mode or "rgb_array"
    try:
        return original.render()
    finally:
        original.render_mode = mode


@functools.cache
def _painter(original_class: Any) -> Any:
    env = original_class()
    env.reset()
    return env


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


TWINS = {
    twin.original: twin
    for twin in (Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum)
}


class _Masked(Twin):
    """RL Zoo's `NoVel` tasks, which need memory: every velocity is shown as 0."""

    shown: ClassVar[tuple[int, ...]]

    def observe(self, state: Array) -> Array:
        return super().observe(state) * np.array(self.shown, np.float32)


class CartPoleNoVel(_Masked, CartPole):
    shown = (1, 0, 1, 0)


class PendulumNoVel(_Masked, Pendulum):
    shown = (1, 1, 0)


class MountainCarNoVel(_Masked, MountainCar):
    shown = (1, 0)


class MountainCarContinuousNoVel(_Masked, MountainCarContinuous):
    shown = (1, 0)
