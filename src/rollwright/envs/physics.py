"""The same environment with heavier, rougher or longer parts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from rollwright.envs.classic import CartPole
from rollwright.envs.compiled import CompiledEnv
from rollwright.errors import SettingError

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
