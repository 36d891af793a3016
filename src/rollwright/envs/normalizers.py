"""The statistics of wrappers that normalise observations: SB3's and Gymnasium's."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.values import Array
from rollwright.errors import EnvError, SettingError
from rollwright.maths.layout import Layout

_IMMOVABLE = 1e15  # a count beside which no further observation moves a mean

Scaling = tuple[tuple[Array, Array, Array] | None, ...]
"""For each leaf of an observation that is normalised: its mean, its deviation and a bound."""


class Statistics(NamedTuple):
    """What a wrapper has measured, by key of a Dict observation, or else under ""."""

    wrapper: str
    means: dict[str, Array]
    variances: dict[str, Array]
    seen: float
    epsilon: float
    clip: float
    in_each_copy: bool
    """Whether each environment had a wrapper of its own, rather than the vector one for all."""

    def scaling(self, layout: Layout) -> Scaling:
        """How to do the wrapper's work on observations of this space."""
        keys = ["".join(map(str, leaf.path)) for leaf in layout.leaves]
        shapes = {key: leaf.shape for key, leaf in zip(keys, layout.leaves, strict=True)}
        if any(shapes.get(key) != mean.shape for key, mean in self.means.items()):
            raise SettingError(
                f"This agent was trained under {self.wrapper}, whose observations a later wrapper "
                "reshaped, so it can only act in an environment with both. To act anywhere, "
                f"train with {self.wrapper} outermost, or with normalize=True in its place."
            )
        return tuple(
            (self.means[key], np.sqrt(self.variances[key] + self.epsilon), np.array(self.clip))
            if key in self.means
            else None
            for key in keys
        )


def normalized(layout: Layout, scaling: Scaling, observation: Any) -> Any:
    """An observation as the wrapper would give it. The arrays may be NumPy's or JAX's."""

    def scaled(array: Any, mean: Any, deviation: Any, bound: Any) -> Any:
        return ((array - mean) / deviation).clip(-bound, bound).astype(np.float32)

    pairs = zip(layout.split(observation), scaling, strict=True)
    return layout.join(array if by is None else scaled(array, *by) for array, by in pairs)


class Normalizers:
    """The one wrapper around a batch of environments, or the wrapper of each."""

    def __init__(self, envs: EnvBatch, outer: Any) -> None:
        self._envs, self._outer = envs, outer

    @classmethod
    def of(cls, envs: EnvBatch) -> "Normalizers | None":
        """None if the observations are raw."""
        env = envs.given if hasattr(envs.given, "num_envs") else None
        while (fields := getattr(env, "__dict__", None)) is not None:
            if "obs_rms" in fields and fields.get("norm_obs", True):
                return cls(envs, env)
            env = fields.get("venv", fields.get("env"))
        with contextlib.suppress(EnvError):  # these give no access to their wrappers
            names, every = ("obs_rms", "update_running_mean"), range(envs.n_envs)
            if envs.backend != "compiled" and all(
                envs.call("has_wrapper_attr", every, name) == [True] * envs.n_envs for name in names
            ):
                return cls(envs, None)
        return None

    def read(self) -> Statistics:
        """Their statistics as they are now, pooled."""
        held = [_by_key(each) for each in self._get("obs_rms")]
        counts = np.array([max(part.count for part in each.values()) for each in held], float)
        means, variances = {}, {}
        for key in held[0]:
            centres = np.array([each[key].mean for each in held], float)
            means[key] = np.average(centres, 0, counts)
            spreads = np.array([each[key].var for each in held]) + (centres - means[key]) ** 2
            variances[key] = np.average(spreads, 0, counts)
        name = "VecNormalize" if hasattr(self._outer, "venv") else "NormalizeObservation"
        epsilon, clip = self._get("epsilon")[0], getattr(self._outer, "clip_obs", np.inf)
        numbers = float(counts.sum()), float(epsilon), float(clip)
        return Statistics(name, means, variances, *numbers, self._outer is None)

    def are_new(self) -> bool:
        """Whether they have seen no more than one reset."""
        return self.read().seen < self._envs.n_envs + 1

    def write(self, statistics: Statistics) -> None:
        """Have them go on from these statistics."""
        held = copy.deepcopy(self._get("obs_rms"))
        shapes = {key: mean.shape for key, mean in statistics.means.items()}
        for parts in map(_by_key, held):
            if {key: np.shape(part.mean) for key, part in parts.items()} != shapes:
                raise SettingError(
                    f"The environment normalises other observations than the {statistics.wrapper} "
                    "that this agent was trained under."
                )
            for key, part in parts.items():
                part.mean, part.var = statistics.means[key].copy(), statistics.variances[key].copy()
                part.count = statistics.seen / len(held)
        self._put(held)

    @contextlib.contextmanager
    def lent(self, statistics: Statistics) -> Iterator[None]:
        """A block in which they have these statistics, which stay as they are."""
        own = self._get("obs_rms")
        self.write(statistics._replace(seen=_IMMOVABLE))
        try:
            yield
        finally:
            self._put(own)

    def _get(self, name: str) -> list[Any]:
        if self._outer is not None:
            return [getattr(self._outer, name)]
        return self._envs.call("get_wrapper_attr", range(self._envs.n_envs), name)

    def _put(self, held: list[Any]) -> None:
        if self._outer is not None:
            (self._outer.obs_rms,) = held
            return
        for index, each in enumerate(held):
            self._envs.call("set_wrapper_attr", [index], "obs_rms", each)


def _by_key(moments: Any) -> Mapping[str, Any]:
    return moments if isinstance(moments, Mapping) else {"": moments}
