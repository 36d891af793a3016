"""The host driver's compiled update.

With a small network, walking pytrees and fetching scalars one by one would cost more than the
update. So for the length of a chunk the state is a plain list, and the scalars are one array.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import Shared, shared
from rollwright.envs.values import Array
from rollwright.training.driver import ChunkInput
from rollwright.training.functions import AgentFunctions, State, UpdateMetrics
from rollwright.transition import Transition


class HostUpdater:
    """Holds a state's arrays, the policy's first.

    A replay's many updates change them in place: allocating them would cost as much as a small
    update. Others may keep the state that they gave or were shown, so that is copied first.
    """

    def __init__(self, functions: AgentFunctions, state: State, chunk: ChunkInput) -> None:
        self.functions, self._strategy = functions, chunk.strategy
        self.arrays, self._structure = jax.tree.flatten(state)
        self._shown, self._is_in_place = self.arrays, chunk.strategy.off_policy
        donated = (0, 1) if self._is_in_place else (1,)
        update = Shared(_update, static=3, donated=donated, size=functions.size)
        self._compiled = update.of(functions, self._structure, chunk.executor.mesh)
        self._update = chunk.executor.for_update(self._compiled)

    def update(self, row: Array, rollout: Transition, key_words: Array) -> UpdateMetrics:
        """Learn from a rollout. The scalars and the flag are Python's."""
        replay = self._strategy.lend(rollout)
        is_kept = self._is_in_place and self.arrays is self._shown
        arrays = _copied(self.arrays) if is_kept else self.arrays
        self._compiled.refresh()
        self.arrays, replay, (names, packed), samples = self._update(
            arrays, replay, row, rollout, key_words
        )
        self._strategy.take_back(replay)
        finite, *scalars = np.asarray(packed).tolist()
        return UpdateMetrics(dict(zip(names, scalars, strict=True)), samples, finite)

    @property
    def state(self) -> State:
        """It stays whole. If an update was cut short with the arrays, it is the one last shown."""
        if self.arrays is not self._shown and any(array.is_deleted() for array in self.arrays):
            self.arrays = self._shown
        self._shown = self.arrays
        return jax.tree.unflatten(self._structure, self.arrays)


@shared(0)
def _copied(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]


def _update(functions: AgentFunctions, structure: Any, mesh: Any, *arguments: Any) -> Any:
    arrays, replay, row, rollout, key = arguments
    state = structure.unflatten(arrays)
    state, replay, metrics = functions.update(row, state, replay, rollout, key)
    names = dict.fromkeys(sorted(metrics.scalars))
    packed = jnp.array([metrics.finite, *map(metrics.scalars.get, names)], jnp.float32)
    return jax.tree.leaves(state), replay, (names, packed), metrics.samples
