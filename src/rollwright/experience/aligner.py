"""Whole rows from environments that sometimes spend a step on a reset."""

import collections
from typing import Any

import jax
import numpy as np

from rollwright.envs.host.base import Seen, Stepped
from rollwright.experience.host_collector import Step

_LONGEST_LEAD = 256  # steps


class Aligner:
    """Queues each environment's real transitions until every environment has one.

    Environments that reset less often run ahead. An on-policy driver clears their lead at each
    update: those steps are from the old policy, and a rollout's end bootstraps anyway. For a
    replay, a long lead loses its newest whole episode, so that it cannot grow for ever.
    """

    def __init__(self, n_envs: int) -> None:
        self._queues: list[collections.deque[Step]] = [collections.deque() for _ in range(n_envs)]

    def add(self, step: Step) -> None:
        """Queue a step for the environments that really took it."""
        assert step.stepped.idle is not None
        for queue, idle in zip(self._queues, step.stepped.idle, strict=True):
            if not idle:
                queue.append(step)
        for env, queue in enumerate(self._queues):
            if len(queue) > _LONGEST_LEAD and step.transition.ended[env]:
                _drop_last_episode(queue, env)

    def pop(self) -> Step | None:
        """Each environment's oldest step as one row, if all have one. It lists no episodes."""
        if not all(self._queues):
            return None
        steps = [queue.popleft() for queue in self._queues]

        def diagonal(*batches: Any) -> Any:
            return np.array([batch[env] for env, batch in enumerate(batches)])

        parts = [(step.transition, step.stepped.seen.observation) for step in steps]
        row, observation = jax.tree.map(diagonal, *parts)
        infos = [step.stepped.infos[env] for env, step in enumerate(steps)]
        outcome = (row.next_observation, row.reward, row.terminated, row.truncated)
        return Step(row, Stepped(*outcome, infos, Seen(observation, None)), [])

    def clear(self) -> None:
        """Drop the steps that some environments are ahead by."""
        for queue in self._queues:
            queue.clear()


def _drop_last_episode(queue: collections.deque[Step], env: int) -> None:
    """If all of it is still there."""
    ends = [index for index, step in enumerate(queue) if step.transition.ended[env]]
    while len(ends) > 1 and len(queue) > ends[-2] + 1:
        queue.pop()
