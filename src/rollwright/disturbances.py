"""What an adversary may do to an environment, and the same environment with other physics."""

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.classic import CartPole
from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.games import OTHER_REWARD
from rollwright.errors import SettingError, SpaceError, unknown
from rollwright.maths.layout import is_bounded
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, Settings, setting

__all__ = ["Action", "Bodies", "Disturbance", "Force"]

_MUJOCO = {"mass": ("body_mass", "body_inertia"), "friction": ("geom_friction", "dof_frictionloss")}
_CLASSIC: dict[str, Mapping[str, tuple[str, ...]]] = {
    "CartPoleEnv": CartPole.physics,
    "PendulumEnv": {"mass": ("m",), "length": ("l",)},
}


def quantities(env: Any) -> Mapping[str, tuple[str, ...]]:
    """What can be scaled, each with the attributes that it multiplies."""
    inner = env.unwrapped
    if hasattr(inner, "physics") and isinstance(inner.physics, Mapping):
        return inner.physics
    if _is_mujoco(inner):
        return _MUJOCO
    if type(inner).__name__ not in _CLASSIC:
        raise SettingError(
            f"The physics of {type(inner).__name__} is unknown. Give it an attribute such as "
            'physics = {"mass": ["cart_mass", "pole_mass"]}, which names what each factor scales.'
        )
    return _CLASSIC[type(inner).__name__]


@contextlib.contextmanager
def scaled(env: Any, factors: Mapping[str, float]) -> Iterator[None]:
    """Multiply these quantities of an environment for a while."""
    inner, known = env.unwrapped, quantities(env)
    holder = inner.model if known is _MUJOCO else inner
    names = {name for quantity in factors for name in known[quantity]}
    before = {name: 1.0 * getattr(holder, name) for name in names}

    def assign(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(holder, name, value)
        if known is _MUJOCO:
            import mujoco  # noqa: PLC0415 - an extra, which this environment has loaded

            mujoco.mj_setConst(holder, mujoco.MjData(holder))

    after = dict(before)
    for quantity, factor in factors.items():
        after |= {name: after[name] * factor for name in known[quantity]}
    if isinstance(inner, CompiledEnv):  # as arrays, they change without compiling again
        after = {name: jnp.asarray(value, jnp.float32) for name, value in after.items()}
    assign(after)
    try:
        yield
    finally:
        assign(before)


def _is_mujoco(env: Any) -> bool:
    return hasattr(getattr(env, "model", None), "body_mass")


_positive = checks.number(0, above=True)


class Disturbance(Settings, abc.ABC):
    """What an adversary may do. Its action is a `push`: a vector from −1 to 1.

    Subclass it, write `size` and `apply`, and declare any parameters as annotated attributes.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """A plain value under an inherited parameter's name is its new default."""
        annotations = inspect.get_annotations(cls)
        for field in dataclasses.fields(cls):
            if (name := field.name) in vars(cls) and name not in annotations:
                setattr(cls, name, setting(vars(cls)[name], cls._check_of(field), ""))
                annotations[name] = field.type
        cls.__annotations__ = annotations
        super().__init_subclass__()

    @abc.abstractmethod
    def size(self, env: Any) -> int:
        """The length of a push in `env`. Refuse here an environment that does not fit."""

    @abc.abstractmethod
    def apply(self, env: Any, action: Any, push: Any) -> Any:
        """The action that `env` gets, given the protagonist's `action` and the adversary's `push`.

        This may also set attributes of `env`. For a compiled environment it is compiled too, and
        `env` is a copy for this one step.
        """

    def describe(self) -> dict[str, Any] | None:
        return {"name": self.name, **self.values()} if type(self) in _NAMED.values() else None


class Action(Disturbance):
    """Added to a Box action. The sum is clipped to its bounds."""

    name = "action"

    scale: float = setting(0.2, _positive, "in half-ranges of the action, or if unbounded, units")

    def size(self, env: Any) -> int:
        if not isinstance(env.action_space, spaces.Box):
            raise SpaceError(f"The action disturbance needs Box actions, not {env.action_space}.")
        return env.action_space.low.size

    def apply(self, env: Any, action: Any, push: Any) -> Any:
        low, high = env.action_space.low, env.action_space.high
        half = high.astype(float) / 2 - low / 2
        reach = np.where(is_bounded(low, high), half, 1.0).astype(np.float32) * self.scale
        return (action + reach * push.reshape(low.shape)).clip(low, high).astype(action.dtype)


class Force(Disturbance):
    """A horizontal force: on the middle of the compiled CartPole's pole, or the Pendulum's tip."""

    name = "force"

    max_force: float | None = setting(
        None, checks.optional(_positive), "in newtons: 0.1 for CartPole, and 0.5 for Pendulum"
    )

    def size(self, env: Any) -> int:
        if not (isinstance(env, CompiledEnv) and hasattr(env, "side_force")):
            raise SettingError(
                f"The force disturbance is for the compiled CartPole and Pendulum, not {env}. "
                "For MuJoCo, use rw.disturbances.Bodies."
            )
        return 1

    def apply(self, env: Any, action: Any, push: Any) -> Any:
        env.side_force = (self.max_force or env.usual_side_force) * push[0]
        return action


def _axes(value: Any) -> str:
    if not (isinstance(value, str) and value and len(set(value) & set("xyz")) == len(value)):
        raise Expected('letters from x, y and z, such as "xz"')
    return value


class Bodies(Disturbance):
    """Forces on the centres of named MuJoCo bodies."""

    name = "bodies"
    _positional = ("bodies",)

    bodies: tuple[str, ...] = setting((), checks.names, "their names in the model")
    max_force: float = setting(5.0, _positive, "in newtons, along each axis")
    axes: str = setting("xz", _axes, "of the world; planar models move in x and z")

    def size(self, env: Any) -> int:
        model = getattr(env.unwrapped, "model", None)
        if not hasattr(model, "nbody"):
            raise SettingError(f"Forces on bodies need a MuJoCo environment, not {env}.")
        known = list(filter(None, (model.body(index).name for index in range(1, model.nbody))))  # type: ignore[union-attr]
        if not self.bodies:
            raise SettingError(f"Name the bodies to push. This model has: {', '.join(known)}.")
        for name in self.bodies:
            if name not in known:
                raise SettingError(unknown("body", name, known))
        return len(self.bodies) * len(self.axes)

    def apply(self, env: Any, action: Any, push: Any) -> Any:
        columns = ["xyz".index(axis) for axis in self.axes]
        for name, force in zip(self.bodies, push.reshape(len(self.bodies), -1), strict=True):
            env.unwrapped.data.body(name).xfrc_applied[columns] = self.max_force * force
        return action


_NAMED: dict[str, type[Disturbance]] = {kind.name: kind for kind in (Action, Force, Bodies)}


def disturbance_for(value: Any, env: Any) -> Disturbance:
    """An object, a name, `{name: ..., ...}`, or "auto": a force if `env` takes one."""
    if value == "auto":
        if not (hasattr(env, "side_force") or isinstance(env.action_space, spaces.Box)):
            raise SettingError(
                f"No disturbance is made for {env}, whose actions are {env.action_space}. "
                "Pass a rw.disturbances.Disturbance of your own."
            )
        value = "force" if hasattr(env, "side_force") else "action"
    if isinstance(value, str | Mapping):
        options: dict[str, Any] = {"name": value} if isinstance(value, str) else dict(value)
        name = options.pop("name", "bodies" if "bodies" in options else None)
        if not isinstance(name, str) or name not in _NAMED:
            raise SettingError(unknown("disturbance", name, _NAMED))
        return _NAMED[name](**options)
    if not isinstance(value, Disturbance):
        raise SettingError(f"disturbance must be a rw.disturbances.Disturbance, got {value!r:.60}.")
    return value


def _joint_spaces(env: Any, disturbance: Disturbance) -> tuple[Any, Any]:
    pushes = spaces.Box(-1, 1, (disturbance.size(env),))
    return spaces.Tuple([env.observation_space] * 2), spaces.Tuple([env.action_space, pushes])


class DisturbedCompiledEnv(CompiledEnv):
    """A joint environment of protagonist and adversary, who see the same and earn opposites."""

    max_episode_steps: Any = Forwarded("env")

    def __init__(self, env: CompiledEnv, disturbance: Disturbance) -> None:
        super().__init__()
        self.env, self.disturbance = env, disturbance
        self.metadata = env.metadata
        self.observation_space, self.action_space = _joint_spaces(env, disturbance)

    def initial(self, key: PRNGKeyArray, **options: Any) -> Any:
        return self.env.initial(key, **options)

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        env = self.env._given({})
        outcome = env.advance(state, self.disturbance.apply(env, *action), key)
        reward = jnp.asarray(outcome.reward, jnp.float32)
        return outcome._replace(reward=reward, info={**outcome.info, OTHER_REWARD: -reward})

    def observe(self, state: Any) -> Any:
        return (self.env.observe(state),) * 2

    def legal_actions(self, state: Any) -> Array | None:
        return self.env.legal_actions(state)

    def draw(self, state: Any) -> Any:
        return self.env.draw(state)


class DisturbedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The same for an environment that Python steps."""

    def __init__(self, env: gymnasium.Env[Any, Any], disturbance: Disturbance) -> None:
        super().__init__(env)
        self.disturbance = disturbance
        self.observation_space, self.action_space = _joint_spaces(env, disturbance)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return (observation, observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, *ends, info = self.env.step(self.disturbance.apply(self.env, *action))
        other = -np.asarray(reward, float).ravel()[0]
        return (seen, seen), reward, *ends, {**info, OTHER_REWARD: other}  # type: ignore[return-value]
