"""A bonus for places that have been visited little."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, Int, PRNGKeyArray

from rollwright import Transition
from rollwright.errors import SettingError, unknown
from rollwright.learners import Reward
from rollwright.settings import checks
from rollwright.settings.declaration import Expected, setting
from rollwright.settings.schedules import scheduled

_BITS = 18  # of a cell's hash


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise Expected("the name of an entry")
    return value


class Novelty(Reward):
    """A `reward_fn` that adds bonus · λ/(λ + N), where N counts earlier visits to the cell reached.

    On a level, its default keeps an option's parent from sitting still. A replay asks anew each
    time that it draws a step, and N is then all other visits so far.
    """

    key: str | None = setting(
        "parent_position", checks.optional(_name), "the entry that is a place; None for all"
    )
    cell: float = setting(0.1, checks.number(0, above=True), "the width of a cell")
    bonus: float = setting(0.01, scheduled(0), "for a first visit")
    halving: float = setting(1.0, scheduled(0, above=True), "λ, the visits that halve it")

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> Any:
        names = observation_space.keys() if isinstance(observation_space, spaces.Dict) else ()
        if self.key is not None and self.key not in names:
            raise SettingError(f"{unknown('entry', self.key, names)} Novelty(key=None) takes all.")
        return np.zeros(2**_BITS, np.int32)

    def _cells(self, rows: Transition) -> Int[Array, " rows"]:
        seen = rows.next_observation if self.key is None else rows.next_observation[self.key]
        places = jnp.hstack([each.reshape(rows.reward.size, -1) for each in jax.tree.leaves(seen)])
        odd = (
            np.random.default_rng(0).integers(2**31, size=places.shape[1], dtype=np.uint32) * 2 + 1
        )
        cells = jnp.floor(places / self.cell).astype(jnp.int32).astype(jnp.uint32)
        return ((cells * odd).sum(1, jnp.uint32) >> (32 - _BITS)).astype(jnp.int32)

    def observe(self, state: Array, rollout: Transition) -> tuple[Array, dict[str, Array]]:
        return state.at[self._cells(rollout)].add(1), {}

    def reward(self, state: Array, transition: Transition) -> Array:
        return self._rewards(state, jax.tree.map(lambda each: each[None], transition))[0]

    def rewards(self, state: Array, batch: Transition) -> Array:
        if type(self).reward is not Novelty.reward:  # a subclass's is written for one transition
            return super().rewards(state, batch)
        return self._rewards(state, batch)

    def _rewards(self, state: Array, batch: Transition) -> Array:
        """The counts include these steps, so take off each one and those after it in its cell."""
        cells = self._cells(batch)
        order = jnp.argsort(cells, stable=True)
        onward = jnp.searchsorted(cells[order], cells, side="right") - jnp.argsort(order)
        earlier = jnp.maximum(state[cells] - onward, 0)
        return batch.reward + self.bonus * self.halving / (self.halving + earlier)
