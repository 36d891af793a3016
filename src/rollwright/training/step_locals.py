"""What callbacks are shown of a step. As in SB3, what they write into it is learnt from."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.base import StepResult
from rollwright.envs.values import action_for_environment
from rollwright.envs.vec_env import sb3_infos
from rollwright.maths.layout import Spaces
from rollwright.transition import Episode, Transition

STEP_KEYS = ("actions", "clipped_actions", "rewards", "dones", "infos", "new_obs", "transition")
_TIMEOUT, _FINAL = "TimeLimit.truncated", "terminal_observation"


class StepLocals:
    """`actions` and `rewards` are the transition's own arrays. The rest are derived from it."""

    def __init__(
        self,
        transition: Transition,
        result: StepResult,
        spaces: Spaces,
        episodes: Sequence[Episode],
        seconds: float,
    ) -> None:
        infos, dones = sb3_infos(spaces.observation, result), transition.ended
        for episode in episodes:
            summary = {**episode.info, "r": episode.reward, "l": episode.length}
            infos[episode.env].setdefault("episode", {**summary, "t": seconds})
        self.values: dict[str, Any] = {
            "actions": transition.action,
            "clipped_actions": action_for_environment(spaces.action, transition.action),
            "rewards": transition.reward,
            "dones": dones,
            "infos": infos,
            "new_obs": result.observed.observation,
            "transition": transition,
        }
        self._layout, self._ended = spaces.observation, dones.tolist()
        self._dones, self._timeouts = self._ended, [info[_TIMEOUT] for info in infos]
        self._finals = [info.get(_FINAL) for info in infos] if True in self._ended else None
        is_shared = result.observed.observation is transition.next_observation
        self._new_obs = None if is_shared else fingerprint(result.observed.observation)

    def write_back(self) -> None:
        """Put into the transition what has been written to `dones`, `infos` and `new_obs`."""
        infos, new_obs = self.values["infos"], self.values["new_obs"]
        dones = self.values["dones"].tolist()
        timeouts = [info.get(_TIMEOUT, False) for info in infos]
        if dones != self._dones or timeouts != self._timeouts:
            self._set_endings(dones, timeouts)
        if self._new_obs is not None and fingerprint(new_obs) != self._new_obs:
            going_on = ~np.array(self._ended)
            self._set_successors(going_on, jax.tree.map(lambda array: array[going_on], new_obs))
        for env, final in enumerate(self._finals) if self._finals else ():
            if final is not None and infos[env].get(_FINAL, final) is not final:
                self._set_successors(env, infos[env][_FINAL])

    def _set_endings(self, dones: list[bool], timeouts: list[bool]) -> None:
        transition = self.values["transition"]
        for env, (done, timeout) in enumerate(zip(dones, timeouts, strict=True)):
            if (done, timeout) != (self._dones[env], self._timeouts[env]):
                transition.terminated[env] = done and not timeout
                # An episode that did end is at least cut.
                transition.truncated[env] = timeout if done else self._ended[env]
        self._dones, self._timeouts = dones, timeouts

    def _set_successors(self, index: Any, observations: Any) -> None:
        successors = self._layout.split(self.values["transition"].next_observation)
        for array, rows in zip(successors, self._layout.split(observations), strict=True):
            array[index] = rows


def fingerprint(arrays: Any) -> list[bytes]:
    """Equal for as long as nobody writes to these arrays."""
    return [array.tobytes() for array in jax.tree.leaves(arrays)]
