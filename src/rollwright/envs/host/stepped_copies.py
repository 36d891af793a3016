"""Copies of a compiled environment, stepped from Python: for evaluation and `collect`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from rollwright.compilation.sharing import shared
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.copies import Copies, Episodes, Result
from rollwright.envs.host.base import HostEnvs, Options, Seen, Stepped
from rollwright.envs.host.batched import BatchedInfos
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, clock_at, keys_at, origins


class SteppedCopies(HostEnvs):
    """One compiled call steps every copy. For training, agents compile `env` themselves."""

    backend = "compiled"

    def __init__(self, env: CompiledEnv, n_envs: int) -> None:
        self.env, self.n_envs = env, n_envs
        self.spaces = Spaces.of(env.observation_space, env.action_space)
        self._seed(np.random.SeedSequence().generate_state(1).item())

    def _seed(self, seed: int) -> None:
        streams = (Stream.STEP, Stream.RESET)
        self._origins = np.stack([origins(seed, stream, self.n_envs) for stream in streams])
        self._count = 0

    def _clock(self) -> Any:
        self._count += 1
        return clock_at(self._count)

    def reset(self, seed: int | None, options: Options = None) -> Seen:
        if seed is not None:
            self._seed(seed)
        self._options, copies = options, Copies.of(self.env, options)
        self._episodes = _start(copies, copies.inputs, self._origins, self._clock())
        return Seen(*_to_numpy((self._episodes.observation, self._episodes.action_mask)))

    def step(self, actions: Any) -> Stepped:
        copies = Copies.of(self.env, self._options, self._episodes)
        episodes = copies.fitted(self._episodes)
        result, self._episodes = _step(
            copies, copies.inputs, episodes, actions, self._origins, self._clock()
        )
        seen = Seen(self._episodes.observation, self._episodes.action_mask)
        if (mask := result.episodes.action_mask) is not None:  # a timeout's target needs it
            result = result._replace(info={**result.info, "action_mask": mask})
        observation, reward, terminated, truncated, info, seen = _to_numpy(
            (result.episodes.observation, *result[1:], seen)
        )
        infos = BatchedInfos(info, self.n_envs)
        return Stepped(observation, reward.astype(float), terminated, truncated, infos, seen)

    def render(self) -> Sequence[Any]:
        states = jax.device_get(self._episodes.state)
        return [self.env.draw(jax.tree.map(itemgetter(i), states)) for i in range(self.n_envs)]

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        member = getattr(self.env, name)  # the copies share one set of attributes
        return [member(*args, **kwargs) if callable(member) else member] * len(indices)


def _to_numpy(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


@shared()
def _start(copies: Copies, inputs: Any, origin: Array, clock: Array) -> Episodes:
    return copies.given(inputs).start(keys_at(origin[1], clock))


@shared()
def _step(
    copies: Copies, inputs: Any, episodes: Episodes, actions: Any, origin: Array, clock: Array
) -> tuple[Result, Episodes]:
    copies = copies.given(inputs)
    result = copies.step(episodes, actions, keys_at(origin[0], clock), False)
    return result, copies.renew(result, keys_at(origin[1], clock))
