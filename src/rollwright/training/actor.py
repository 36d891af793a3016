"""A learner's policy as an actor for the host collector: one plain compiled call a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.envs.copies import where_rows
from rollwright.envs.host.base import Seen
from rollwright.envs.values import Array
from rollwright.maths.randomness import Stream, origins
from rollwright.training.program import Policy, Program, View


def acting_origins(seed: int, n_envs: int) -> Array:
    """Where each environment's keys for steps and for rollouts start."""
    return np.stack([origins(seed, stream, n_envs) for stream in (Stream.ACT, Stream.ROLLOUT)])


class LearnerActor:
    """Holds the memory and the counters between steps.

    Outside training no update starts a new rollout, so one starts every `period` steps.
    """

    def __init__(
        self,
        n_envs: int,
        seed: int,
        device: Any,
        *,
        deterministic: bool = False,
        period: int = 2**31,
    ) -> None:
        self._period = period
        self.clock = 0
        self.rollout_step = 0
        self.memory: Any = None
        self._n_envs, self._device, self._deterministic = n_envs, device, deterministic
        self._origins = jax.device_put(acting_origins(seed, n_envs), device)

    def use(self, program: Program, policy: Policy, numbers: Any) -> None:
        """Act with this policy from now on."""
        # Flattened once here: walking Equinox modules costs more than a small network's step.
        leaves, structure = jax.tree.flatten(policy)
        self._fixed = (tuple(leaves), jax.device_put(numbers, self._device), self._origins)
        self._act = _compiled(program, structure, self._deterministic)
        if self.memory is None:
            blank = program.blank_memory(numbers, policy, self._n_envs)
            self.memory = jax.device_put(blank, self._device)

    def __call__(self, seen: Seen, starts: Array) -> tuple[Any, dict[str, Any]]:
        counters = np.array((*divmod(self.clock, 2**32), self.rollout_step), np.uint32)
        action, self.memory, extras = self._act(
            *self._fixed, counters, seen.observation, seen.action_mask, self.memory, starts
        )
        self.clock += 1
        self.rollout_step = (self.rollout_step + 1) % self._period
        return _to_numpy(action), _to_numpy(extras) if extras else {}


def _to_numpy(tree: Any) -> Any:
    return np.array(tree) if isinstance(tree, jax.Array) else jax.tree.map(np.array, tree)


@functools.lru_cache(maxsize=64)
def _compiled(program: Program, structure: Any, deterministic: bool) -> Callable[..., Any]:
    def act(leaves: Any, numbers: Any, origin: Any, counters: Any, *situation: Any) -> Any:
        observation, mask, memory, starts = situation
        policy = structure.unflatten(leaves)
        memory = where_rows(starts, program.blank_memory(numbers, policy, len(starts)), memory)
        view = View(observation, mask, memory, counters[:2], counters[2].astype(jnp.int32))
        return tuple(program.decide(numbers, policy, view, origin, deterministic=deterministic))

    return jax.jit(act)
