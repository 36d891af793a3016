"""The host driver's compiled update.

With a small network, walking pytrees and fetching scalars one by one would cost more than the
update. So for the length of a chunk the state is a plain list, and the scalars are one array.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import Shared
from rollwright.envs.values import Array
from rollwright.training.driver import ChunkInput
from rollwright.training.functions import AgentFunctions, State, UpdateMetrics
from rollwright.transition import Transition

_LARGE = 2**23  # bytes


class HostUpdater:
    """Holds a state's arrays, the policy's first."""

    def __init__(self, functions: AgentFunctions, state: State, chunk: ChunkInput) -> None:
        self.functions, self._strategy = functions, chunk.strategy
        self.arrays, self._structure = jax.tree.flatten(state)
        # Fresh memory for a large state costs page faults at each of a replay's many updates.
        is_large = chunk.strategy.off_policy and sum(a.nbytes for a in self.arrays) > _LARGE
        update = Shared(
            _update, static=3, donated=(0, 1) if is_large else (1,), size=functions.size
        )
        self._compiled = update.of(functions, self._structure, chunk.executor.mesh)
        self._update, self._must_copy = chunk.executor.for_update(self._compiled), is_large

    def update(self, row: Array, rollout: Transition, key_words: Array) -> UpdateMetrics:
        """Learn from a rollout. The scalars and the flag are Python's."""
        replay = self._strategy.lend(rollout)
        if self._must_copy:  # others may hold the arrays that the chunk began with
            self.arrays, self._must_copy = jax.device_put(self.arrays, may_alias=False), False
        self._compiled.refresh()
        self.arrays, replay, (names, packed), samples = self._update(
            self.arrays, replay, row, rollout, key_words
        )
        self._strategy.take_back(replay)
        finite, *scalars = np.asarray(packed).tolist()
        return UpdateMetrics(dict(zip(names, scalars, strict=True)), samples, finite)

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self.arrays)


def _update(functions: AgentFunctions, structure: Any, mesh: Any, *arguments: Any) -> Any:
    arrays, replay, row, rollout, key = arguments
    state = structure.unflatten(arrays)
    state, replay, metrics = functions.update(row, state, replay, rollout, key)
    names = dict.fromkeys(sorted(metrics.scalars))
    packed = jnp.array([metrics.finite, *map(metrics.scalars.get, names)], jnp.float32)
    return jax.tree.leaves(state), replay, (names, packed), metrics.samples
