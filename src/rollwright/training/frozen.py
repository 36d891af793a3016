"""Policies that do not learn, in the form that a compiled environment can run inside it."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from rollwright.envs.base import Observed
from rollwright.envs.normalizers import normalized
from rollwright.envs.traceable import Traceable
from rollwright.envs.values import Array
from rollwright.maths.randomness import branch
from rollwright.training.engine import Engine
from rollwright.training.functions import ActingInput, Policy
from rollwright.training.host.actor import LearnerActor


class Player(Traceable, abc.ABC):
    """Acts in one environment."""

    def blank_memory(self) -> Any:
        """Its memory at the start of an episode."""
        return None

    @abc.abstractmethod
    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        """An action, and the next memory."""


class Frozen(Player):
    """A copy of an agent's policy. It explores as little as it will at the end of its training."""

    def __init__(
        self, engine: Engine, policy: Policy | None = None, *, deterministic: bool = False
    ) -> None:
        self.functions, rows = engine.outside_training(remaining=0.0)
        self.policy = engine.policy if policy is None else policy
        self.rows = jax.device_put(rows, engine.device)
        self.deterministic, self.device = deterministic, engine.device
        self.obeys_masks, self.scaling = engine.settings.action_masks, None
        statistics = engine.inputs.statistics
        if statistics is not None and not statistics.in_each_copy:  # no seat has that wrapper
            self.scaling = jax.device_put(
                statistics.scaling(engine.spaces.observation), self.device
            )

    def as_in_training(self, observation: Any, mask: Any) -> Observed:
        """What the policy is shown of an observation and a mask."""
        if self.scaling is not None:
            observation = normalized(self.functions.spaces.observation, self.scaling, observation)
        return Observed(observation, mask if self.obeys_masks else None)

    def blank_memory(self) -> Any:
        return _first(self.functions.blank_memory(self.rows[0], self.policy, 1))

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        observed = jax.tree.map(
            lambda array: array[None], (*self.as_in_training(observation, mask), memory)
        )
        given = ActingInput._make((*observed, np.zeros(2, np.uint32), jnp.int32(0)))
        base_keys = jax.random.key_data(jnp.stack([key, branch(key, 8)]))[:, None]
        decision = self.functions.decide(
            self.rows[0], self.policy, given, base_keys, deterministic=self.deterministic
        )
        return _first((decision.action, decision.memory))

    def host_actor(self, n_envs: int, seed: int, *, deterministic: bool) -> LearnerActor:
        """The same policy, for environments that Python steps."""
        is_greedy = deterministic or self.deterministic
        actor = _FrozenActor(n_envs, seed, self.device, deterministic=is_greedy, period=1)
        actor.player = self
        actor.use(self.functions, self.policy, np.asarray(self.rows))
        return actor


class _FrozenActor(LearnerActor):
    player: Frozen

    def __call__(self, observed: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        return super().__call__(self.player.as_in_training(*observed), starts)


def _first(batch: Any) -> Any:
    return jax.tree.map(lambda array: array[0], batch)
