"""The `callback` of `evaluate_policy`, which in SB3 is shown that function's local variables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollwright.envs.base import EnvBatch, StepResult
from rollwright.envs.values import action_for_environment
from rollwright.envs.vec_env import sb3_infos, vec_env_of
from rollwright.evaluation.playing import Tally
from rollwright.transition import Transition

StepCallback = Callable[[dict[str, Any], dict[str, Any]], Any]


class Caller:
    """Calls it for each environment whose step counts, before the tally has that step."""

    def __init__(self, callback: StepCallback, model: Any, envs: EnvBatch, tally: Tally) -> None:
        self._callback, self._spaces, self._tally = callback, envs.spaces, tally
        self._returns, self._lengths = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int)
        self._constants = {"model": model, "env": vec_env_of(envs), "n_envs": envs.n_envs}

    def show(self, transition: Transition, step: StepResult) -> None:
        """One step of every environment."""
        infos, dones = sb3_infos(self._spaces.observation, step), step.terminated | step.truncated
        for episode in step.episodes:
            infos[episode.env].setdefault("episode", {"r": episode.reward, "l": episode.length})
        counts = self._tally.wanted if step.idle is None else self._tally.wanted & ~step.idle
        self._returns += transition.reward
        self._lengths += 1
        counted = [episode for episode, _ in self._tally.episodes]
        finished = {episode.env: episode for episode in step.episodes}
        shared = self._constants | {
            "observations": transition.observation,
            "actions": action_for_environment(self._spaces.action, transition.action),
            "new_observations": step.observed.observation,
            "rewards": transition.reward,
            "dones": dones,
            "infos": infos,
            "episode_starts": dones,
            "current_rewards": self._returns,
            "current_lengths": self._lengths,
        }
        for i in np.flatnonzero(counts).tolist():
            own = {"i": i, "reward": transition.reward[i], "done": dones[i], "info": infos[i]}
            so_far = {
                "episode_rewards": [each.reward for each in counted],
                "episode_lengths": [each.length for each in counted],
                "episode_counts": np.bincount([each.env for each in counted], minlength=len(infos)),
            }
            self._callback(shared | own | so_far, {})
            counted += [finished[i]] if i in finished else []
            if dones[i]:
                self._returns[i] = self._lengths[i] = 0
