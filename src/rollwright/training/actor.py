"""A learner's policy as an actor for the host collector: at most one compiled call a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.envs.copies import where_rows
from rollwright.envs.host.base import Seen
from rollwright.envs.values import Array
from rollwright.learners.actor_critic import ActorCriticLearner
from rollwright.maths.randomness import Stream, clock_at, keys_at, origins
from rollwright.networks.numpy_policy import Noise, NumpyPolicy
from rollwright.training.program import Policy, Program, View

_NOISE_BLOCK = 256  # steps drawn at once; a power of two, so a block shares its clock's high word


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
        self.clock = 0
        self.rollout_step = 0
        self.memory: Any = None
        self._n_envs, self._device = n_envs, device
        self._deterministic, self._period = deterministic, period
        self._origins = jax.device_put(acting_origins(seed, n_envs), device)
        self._noise_block, self._noises = -1, np.empty(0)

    def use(self, program: Program, policy: Policy, numbers: Any) -> None:
        """Act with this policy from now on."""
        self._twin = None
        if isinstance(program.learner.value, ActorCriticLearner):
            self._twin = NumpyPolicy.of(policy.networks, self._n_envs)
        if self._twin is not None:
            self._normalize = policy.normalizer.in_numpy()
            return
        # Flattened once here: walking Equinox modules costs more than a small network's step.
        leaves, structure = jax.tree.flatten(policy)
        self._fixed = (tuple(leaves), jax.device_put(numbers, self._device), self._origins)
        self._act = _compiled(program, structure, self._deterministic)
        if self.memory is None:
            blank = program.blank_memory(numbers, policy, self._n_envs)
            self.memory = jax.device_put(blank, self._device)

    def __call__(self, seen: Seen, starts: Array) -> tuple[Any, dict[str, Any]]:
        decided: tuple[Any, dict[str, Any]]
        if self._twin is not None:
            noise = None if self._deterministic else self._noise(self._twin.noise)
            decided = self._twin(self._normalize(seen.observation), seen.action_mask, noise), {}
        else:
            counters = np.array((*divmod(self.clock, 2**32), self.rollout_step), np.uint32)
            action, self.memory, extras = self._act(
                *self._fixed, counters, *seen, self.memory, starts
            )
            decided = jax.tree.map(np.array, (action, extras))
        self.clock += 1
        self.rollout_step = (self.rollout_step + 1) % self._period
        return decided

    def _noise(self, noise: Noise) -> Array:
        block, row = divmod(self.clock, _NOISE_BLOCK)
        if block != self._noise_block:
            drawn = _draw_block(noise, self._origins, clock_at(block * _NOISE_BLOCK))
            self._noise_block, self._noises = block, np.asarray(drawn)
        return self._noises[row]


@functools.partial(jax.jit, static_argnums=0)
def _draw_block(noise: Noise, origin: jax.Array, clock: jax.Array) -> jax.Array:
    clocks = clock + np.array([[0, step] for step in range(_NOISE_BLOCK)], np.uint32)
    return jax.vmap(jax.vmap(noise))(keys_at(origin[0], clocks[:, None]))


@functools.lru_cache(maxsize=64)
def _compiled(program: Program, structure: Any, deterministic: bool) -> Callable[..., Any]:
    def act(leaves: Any, numbers: Any, origin: Any, counters: Any, *situation: Any) -> Any:
        observation, mask, memory, starts = situation
        policy = structure.unflatten(leaves)
        memory = where_rows(starts, program.blank_memory(numbers, policy, len(starts)), memory)
        view = View(observation, mask, memory, counters[:2], counters[2].astype(jnp.int32))
        return tuple(program.decide(numbers, policy, view, origin, deterministic=deterministic))

    return jax.jit(act)
