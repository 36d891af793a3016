"""Exploration noise for deterministic policies, in units of half an action's range."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from rollwright.errors import SettingError, unknown
from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected, setting
from rollwright.settings.schedules import Tunable, scheduled


def _each(check: Check) -> Check:
    """One value for every action, or a value for each."""

    def check_each(value: Any) -> Any:
        if isinstance(value, list | tuple) or np.ndim(value):
            return tuple(map(check, np.ravel(value).tolist()))
        return check(value)

    return check_each


class ActionNoise(Tunable, abc.ABC):
    """A process that each environment runs for itself, and starts anew with each episode.

    Subclass it and write `draw`, in JAX. Noise is in units of half an action's range.
    """

    name: ClassVar[str]
    _positional: ClassVar[tuple[str, ...]] = ("mean", "sigma")

    mean: Any = setting(0.0, _each(checks.number()), "where the noise is centred")
    sigma: Any = setting(0.1, _each(scheduled(0)), "its scale; a single one may be a schedule")

    def initial(self) -> Any:
        """What comes before an episode's first draw."""
        return 0.0

    @abc.abstractmethod
    def draw(self, previous: Any, normal: Any) -> Any:
        """The next noise, given the `previous` and a standard `normal` draw for each action."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__} has no attribute {name!r}. It only describes the noise, which "
            "the agent draws and resets. To let it decay, give sigma a schedule."
        )

    def refuse_unfit(self, size: int) -> None:
        """Refuse a vector that has not one entry for each action."""
        for name, value in self.values().items():
            if isinstance(value, tuple) and len(value) not in (1, size):
                raise SettingError(
                    f"action_noise's {name} has {len(value)} entries, for {size} actions."
                )

    def describe(self) -> dict[str, Any] | None:
        return {"name": self.name, **self.values()} if type(self) in _NAMED.values() else None


class NormalActionNoise(ActionNoise):
    """Independent Gaussian noise."""

    name = "normal"

    def draw(self, previous: Any, normal: Any) -> Any:
        return _array(self.mean) + _array(self.sigma) * normal


class OrnsteinUhlenbeckActionNoise(ActionNoise):
    """Brownian motion that is pulled towards the mean."""

    name = "ornstein-uhlenbeck"
    _positional = ("mean", "sigma", "theta", "dt", "initial_noise")

    theta: float = setting(0.15, checks.number(0), "rate of the pull")
    dt: float = setting(1e-2, checks.number(0, above=True), "length of a step")
    initial_noise: Any = setting(
        None, checks.optional(_each(checks.number())), "the noise before each episode's first step"
    )

    def initial(self) -> Any:
        return 0.0 if self.initial_noise is None else _array(self.initial_noise)

    def draw(self, previous: Any, normal: Any) -> Any:
        pull = self.theta * (_array(self.mean) - previous) * self.dt
        return previous + pull + _array(self.sigma) * self.dt**0.5 * normal


_NAMED = {noise.name: noise for noise in (NormalActionNoise, OrnsteinUhlenbeckActionNoise)}
_IN_SB3 = {
    "mean": "_mu",
    "sigma": "_sigma",
    "theta": "_theta",
    "dt": "_dt",
    "initial_noise": "initial_noise",
}


def _array(value: Any) -> Any:
    return np.array(value, np.float32) if isinstance(value, tuple) else value


def action_noise(value: Any) -> ActionNoise:
    """The check for one of ours, one of SB3's, a name, or `{name: ..., sigma: ...}`."""
    if isinstance(value, ActionNoise):
        return value
    if isinstance(value, str | Mapping):
        options: dict[str, Any] = {"name": value} if isinstance(value, str) else dict(value)
        name = str(options.pop("name", "normal")).replace("_", "-")
        if name not in _NAMED:
            raise SettingError(unknown("action noise", name, _NAMED))
        return _NAMED[name](**options)
    foreign: Any = getattr(value, "base_noise", value)  # looks inside VectorizedActionNoise
    for kind in _NAMED.values():
        if type(foreign).__name__ == kind.__name__:
            return kind(**{name: getattr(foreign, _IN_SB3[name]) for name in kind.defaults()})
    raise Expected("an object from rw.noise, or {name: normal, sigma: 0.1}")
