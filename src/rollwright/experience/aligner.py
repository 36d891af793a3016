"""Whole rows from environments that sometimes spend a step on a reset."""

import collections
from typing import Any

import jax
import numpy as np

from rollwright.envs.host.base import Seen, Stepped
from rollwright.experience.host_collector import Step


class Aligner:
    """Queues each environment's real transitions until every environment has one.

    Environments that reset less often run ahead. An on-policy driver clears their lead at each
    update: those steps are from the old policy, and a rollout's end bootstraps anyway.
    """

    def __init__(self, n_envs: int) -> None:
        self._queues: list[collections.deque[Step]] = [collections.deque() for _ in range(n_envs)]

    def add(self, step: Step) -> None:
        """Queue a step for the environments that really took it."""
        assert step.stepped.idle is not None
        for queue, idle in zip(self._queues, step.stepped.idle, strict=True):
            if not idle:
                queue.append(step)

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
