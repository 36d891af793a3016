"""A replay beneath `VecNormalize`. As in SB3, it holds raw rows, which are normalised as they are
drawn, with the wrapper's latest statistics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.base import EnvBatch, T
from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.host.wrappers import Hook, layers_of
from rollwright.envs.normalizers import normalized
from rollwright.envs.values import read_observation
from rollwright.errors import SettingError
from rollwright.maths.layout import Layout
from rollwright.transition import Transition

SCALES = "rollwright.scales"
"""Where a rollout's extras hold the `Scales`, on their way to an update."""

_LAST = "terminal_observation"
_CHANGE_NOTHING = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


class Scales(NamedTuple):
    """What the wrapper would do now, as arrays for compiled code."""

    observation: Any
    """A `Scaling`."""
    reward: Any
    """A deviation and a bound, or None."""

    def applied(self, layout: Layout, rows: Transition) -> Transition:
        """Raw rows as the wrapper would give them."""
        if self.reward is not None:
            deviation, bound = self.reward
            reward: Any = rows.reward / deviation
            rows = rows._replace(reward=reward.clip(-bound, bound))
        return rows._replace(
            observation=normalized(layout, self.observation, rows.observation),
            next_observation=normalized(layout, self.observation, rows.next_observation),
        )


class RawRows:
    """Reads what lies beneath the wrapper."""

    def __init__(self, envs: EnvBatch, wrapper: Any) -> None:
        self._layout, self._batch, self._wrapper = envs.spaces.observation, (envs.n_envs,), wrapper
        self._hook = Hook(wrapper.venv, "step_wait", self._note_endings)
        self._last_observations: dict[int, Any] = {}

    @classmethod
    def of(cls, envs: EnvBatch, *, normalize: bool) -> "RawRows | None":
        """None if there is no such wrapper. `normalize` is the agent's own setting."""
        if (wrapper := find_vec_normalize(envs.given)) is None:
            return None
        layers = layers_of(envs.given)
        outer = [type(layer).__name__ for layer in layers[: layers.index(wrapper)]]
        others = [name for name in outer if name not in _CHANGE_NOTHING]
        if not (normalize or others or find_vec_normalize(wrapper.venv)):
            return cls(envs, wrapper)
        if not (wrapper.norm_obs or wrapper.norm_reward):
            return None
        if others:
            raise SettingError(
                f"A replay must hold raw transitions, which {others[0]} around VecNormalize hides. "
                "Put VecNormalize outermost, or take it off and pass normalize=True."
            )
        raise SettingError("An agent with a replay takes one VecNormalize or normalize=True.")

    def around(self, step: Callable[[], T]) -> tuple[T, dict[str, Any]]:
        """Take a step. Also gives the raw fields of its transition."""
        before = self._observation()
        self._hook.install()
        try:
            result = step()
        finally:
            self._hook.remove()
        after = self._observation()
        for env, last in self._last_observations.items():
            leaves = self._layout.split(read_observation(self._layout, last))
            for array, leaf in zip(self._layout.split(after), leaves, strict=True):
                array[env] = leaf
        reward = np.array(self._wrapper.old_reward, np.float32)
        return result, {"observation": before, "next_observation": after, "reward": reward}

    def _observation(self) -> Any:
        return read_observation(self._layout, self._wrapper.old_obs, self._batch)

    def _note_endings(self, step_wait: Callable[[], Any]) -> Any:
        """The wrapper keeps no raw last observation, and its clipping cannot be undone."""
        *_, infos = result = step_wait()
        self._last_observations = {i: info[_LAST] for i, info in enumerate(infos) if _LAST in info}
        return result

    def scales(self) -> Scales:
        """As the statistics stand."""
        wrapper = self._wrapper

        def deviation(moments: Any) -> Any:
            return np.sqrt(moments.var + wrapper.epsilon)

        def arrays(*values: Any) -> tuple[Any, ...]:
            return tuple(np.asarray(value, np.float32) for value in values)

        held = wrapper.obs_rms if wrapper.norm_obs else {}
        by_path = {(k,): held[k] for k in held} if isinstance(held, Mapping) else {(): held}
        each = (by_path.get(leaf.path) for leaf in self._layout.leaves)  # type: ignore[arg-type]
        scaling = tuple(of and arrays(of.mean, deviation(of), wrapper.clip_obs) for of in each)
        reward = arrays(deviation(wrapper.ret_rms), wrapper.clip_reward)
        return Scales(scaling, reward if wrapper.norm_reward else None)
