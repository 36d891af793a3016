"""A learner's policy as an actor for the host collector: at most one compiled call a step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import current, shared
from rollwright.envs.base import Observed
from rollwright.envs.precision import narrowing
from rollwright.envs.values import Array
from rollwright.learners.step import is_shortcut_valid
from rollwright.maths.randomness import Stream, base_keys, keys_at, step_count_at
from rollwright.maths.trees import where_rows
from rollwright.networks.numpy_policy import Noise, NumpyPolicy
from rollwright.settings.hyperparameters import PROGRESS, WARM_UP, with_row
from rollwright.training.functions import ActingInput, AgentFunctions, Policy
from rollwright.training.normalizer import in_numpy

_NOISE_BLOCK = 256  # steps drawn at once; a power of two, so a block shares its count's high word


def acting_base_keys(seed: int, n_envs: int) -> Array:
    """Where each environment's keys for steps and for rollouts start."""
    return np.stack([base_keys(seed, stream, n_envs) for stream in (Stream.ACT, Stream.ROLLOUT)])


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
        self.step_count = 0
        self.rollout_step = 0
        self.memory: Any = None
        self._basis: object = None
        self._n_envs, self._device = n_envs, device
        self._deterministic, self._period = deterministic, period
        self._base_keys = jax.device_put(acting_base_keys(seed, n_envs), device)
        self._noise_block, self._noises = -1, np.empty(0)

    def use(self, functions: AgentFunctions, policy: Policy, rows: Array) -> None:
        """Act with this policy, under the first of these rows of hyperparameters."""
        # Flattened once here: walking Equinox modules costs more than a small network's step.
        arrays, structure = jax.tree.flatten(policy)
        self._rows, self._count = rows, len(arrays)
        is_exact = bool(policy.normalizer.low_bits)
        self._narrow = narrowing(functions.spaces.observation, keep_low_bits=is_exact)
        # A callback at each step brings this call at each step, mostly with nothing new.
        if (basis := (functions, structure, rows.tobytes(), current())) != self._basis:
            indices = jax.tree.unflatten(structure, range(len(arrays)))
            self._numpy, self._basis = self._numpy_policy(functions, indices, arrays), basis
        if self._numpy is None:
            self._act = _act.of(functions, structure, self._deterministic)
            if self.memory is None:
                blank = functions.blank_memory(rows[0], policy, self._n_envs)
                self.memory = jax.device_put(blank, self._device)
        self.move_on(arrays, 0)

    def _numpy_policy(
        self, functions: AgentFunctions, indices: Policy, arrays: Any
    ) -> NumpyPolicy | None:
        self._moments: Any = indices.normalizer.observations[0]
        self._low_bits: Any = indices.normalizer.low_bits.get(0)
        self._bound = indices.normalizer.settings.clip_obs
        learner, progress = with_row(functions.learner, self._rows.T), self._rows[:, PROGRESS]
        if not is_shortcut_valid(type(learner), "numpy_policy", "act", "initial_memory"):
            return None
        networks = functions.networks(indices)
        policy = learner.numpy_policy(networks, functions.spaces.action, progress)
        return policy if policy is not None and policy.is_quick(arrays, self._n_envs) else None

    def move_on(self, arrays: Sequence[Any], row: int) -> None:
        """Act under another row, with the policy whose arrays begin this list."""
        if self._numpy is None:
            self._fixed = (tuple(arrays[: self._count]), self._rows[row], self._base_keys)
            return
        self._numpy.load(arrays, row)
        low_bits = None if self._low_bits is None else arrays[self._low_bits]
        self._normalize = self._moments and in_numpy(
            arrays[self._moments.mean], arrays[self._moments.variance], self._bound, low_bits
        )
        self._warm_up = float(self._rows[row, WARM_UP])

    def __call__(self, seen: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        decided: tuple[Any, dict[str, Any]]
        if self._numpy is not None:
            noise = None if self._deterministic else self._noise(self._numpy.noise)
            warming_up = self.rollout_step * self._n_envs < self._warm_up
            observation = (self._normalize or self._narrow)(seen.observation)
            decided = self._numpy(observation, seen.action_mask, noise, warming_up), {}
        else:
            if not self.rollout_step:
                self._act.refresh()
            counters = np.array((*divmod(self.step_count, 2**32), self.rollout_step), np.uint32)
            observation = self._narrow(seen.observation)
            action, self.memory, extras = self._act(
                *self._fixed, counters, observation, seen.action_mask, self.memory, starts
            )
            decided = jax.tree.map(np.array, (action, extras))
        self.step_count += 1
        self.rollout_step = (self.rollout_step + 1) % self._period
        return decided

    def _noise(self, noise: Noise) -> Array:
        block, row = divmod(self.step_count, _NOISE_BLOCK)
        if block != self._noise_block:
            drawn = _draw_block(noise, self._base_keys, step_count_at(block * _NOISE_BLOCK))
            self._noise_block, self._noises = block, np.asarray(drawn)
        return self._noises[row]


@functools.partial(jax.jit, static_argnums=0)
def _draw_block(noise: Noise, keys: jax.Array, step_count: jax.Array) -> jax.Array:
    counts = step_count + np.array([[0, step] for step in range(_NOISE_BLOCK)], np.uint32)
    return jax.vmap(jax.vmap(noise))(keys_at(keys[0], counts[:, None]))


@shared(3)
def _act(
    functions: AgentFunctions,
    structure: Any,
    deterministic: bool,
    leaves: Any,
    row: Any,
    keys: Any,
    counters: Any,
    *situation: Any,
) -> Any:
    observation, mask, memory, starts = situation
    policy = structure.unflatten(leaves)
    memory = where_rows(starts, functions.blank_memory(row, policy, len(starts)), memory)
    inputs = ActingInput(observation, mask, memory, counters[:2], counters[2].astype(jnp.int32))
    return tuple(functions.decide(row, policy, inputs, keys, deterministic=deterministic))
