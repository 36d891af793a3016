"""Batches made of separate environments."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import (
    LIFE_LOST,
    RAW_REWARD,
    HostEnvs,
    Options,
    Seen,
    Stepped,
    failure,
)
from rollwright.envs.host.single import Glimpse, SingleEnv
from rollwright.envs.values import stack, take
from rollwright.errors import EnvError, SettingError, SpaceError
from rollwright.maths.layout import Spaces

Requests = dict[int, tuple[Any, ...]]
"""Arguments, by the index of the environment that gets them."""


class SeparateEnvs(HostEnvs):
    """Asks each `SingleEnv`, wherever it runs, and stacks the answers."""

    @abc.abstractmethod
    def _ask(self, method: str, requests: Requests) -> list[Any]:
        """Call a method of `SingleEnv` in each of these environments."""

    def _learn_spaces(self) -> None:
        first, *others = (
            Spaces.of(*pair)
            for pair in self._ask("describe", dict.fromkeys(range(self.n_envs), ()))
        )
        for index, spaces in enumerate(others, 1):
            if spaces != first:
                raise SpaceError(f"Environment {index} has other spaces than environment 0.")
        self.spaces = first
        (self.stacking,) = self._ask("stacking", {0: ()})

    def reset(self, seed: int | None, options: Options = None) -> Seen:
        requests = {i: (None if seed is None else seed + i, options) for i in range(self.n_envs)}
        glimpses = self._ask("reset", requests)
        return self._seen(
            stack(self.spaces.observation, [g.observation for g in glimpses]), glimpses
        )

    def step(self, actions: Any) -> Stepped:
        requests = {i: (take(self.spaces.action, actions, i),) for i in range(self.n_envs)}
        successors, rewards, terminated, truncated, infos, glimpses = zip(
            *self._ask("step", requests), strict=True
        )
        observation = next_observation = stack(self.spaces.observation, successors)
        if any(terminated) or any(truncated):
            observation = stack(
                self.spaces.observation, [glimpse.observation for glimpse in glimpses]
            )
        lost = [LIFE_LOST in info for info in infos]
        return Stepped(
            next_observation,
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            infos,
            self._seen(observation, glimpses),
            np.array([info[RAW_REWARD] for info in infos]) if RAW_REWARD in infos[0] else None,
            life_lost=np.array(lost) if any(lost) else None,
        )

    def render(self) -> Sequence[Any]:
        return self.call("render", range(self.n_envs))

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        return self._ask("call", dict.fromkeys(indices, (name, args, kwargs)))

    @staticmethod
    def _seen(observation: Any, glimpses: Sequence[Glimpse]) -> Seen:
        absent = [glimpse.action_mask is None for glimpse in glimpses]
        if all(absent):
            return Seen(observation, None)
        if any(absent):
            raise EnvError("the action mask is missing", absent.index(True))
        return Seen(observation, np.array([glimpse.action_mask for glimpse in glimpses]))


class SerialEnvs(SeparateEnvs):
    """Environments stepped one after another, in this process."""

    def __init__(self, envs: Sequence[Any]) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise SettingError("The factory returned the same environment twice. Make a new one.")
        self._envs = [SingleEnv(env) for env in envs]
        self.n_envs = len(envs)
        self._learn_spaces()

    def _ask(self, method: str, requests: Requests) -> list[Any]:
        answers = []
        for index, arguments in requests.items():
            try:
                answers.append(getattr(self._envs[index], method)(*arguments))
            except Exception as error:
                raise failure(error, index) from error
        return answers

    def close(self) -> None:
        for single in self._envs:
            single.env.close()
