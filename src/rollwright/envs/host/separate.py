"""Batches made of separate environments."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import (
    LIFE_LOST,
    HostEnvs,
    Options,
    Seen,
    Stepped,
    blaming,
    stacked_masks,
)
from rollwright.envs.host.layers import innermost
from rollwright.envs.host.single import SingleEnv
from rollwright.envs.values import stack, take
from rollwright.errors import SettingError, SpaceError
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
        requests = {
            i: (None if seed is None else seed + i, options, once)
            for i, once in enumerate(self._own_options())
        }
        observations, masks = zip(*self._ask("reset", requests), strict=True)
        return Seen(stack(self.spaces.observation, observations), stacked_masks(masks))

    def _own_options(self) -> Sequence[Options]:
        """Each environment's, for the next reset alone."""
        return [None] * self.n_envs

    def step(self, actions: Any) -> Stepped:
        seen, taken = self.spaces
        if taken.is_nested:
            actions = [take(taken, actions, i) for i in range(self.n_envs)]
        requests = {i: (actions[i],) for i in range(self.n_envs)}
        successors, rewards, terminated, truncated, infos, glimpses, raw_rewards = zip(
            *self._ask("step", requests), strict=True
        )
        observations, masks = zip(*glimpses, strict=True)
        observation = next_observation = stack(seen, successors)
        if True in terminated or True in truncated:
            observation = stack(seen, observations)
        lost = [LIFE_LOST in info for info in infos]
        return Stepped(
            next_observation,
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            infos,
            Seen(observation, stacked_masks(masks)),
            None if raw_rewards == rewards else np.array(raw_rewards),
            None,
            np.array(lost) if True in lost else None,
        )

    def render(self) -> Sequence[Any]:
        return self.call("render", range(self.n_envs))

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        if name in ("reset", "step"):
            self.driven_by = None
        return self._ask("call", dict.fromkeys(indices, (name, args, kwargs)))

    def parameters(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        return self._ask("parameters", dict.fromkeys(indices, ()))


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
            except Exception:  # entered only now, since this is every step's path
                with blaming(index):
                    raise
        return answers

    def sources(self) -> Sequence[Any]:
        return [layer for single in self._envs for layer in innermost(single.env)]

    def close(self) -> None:
        for single in self._envs:
            single.env.close()
