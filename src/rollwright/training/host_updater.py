"""`Program.update`, called from Python many times over.

With a small network, walking pytrees and fetching scalars one by one would cost more than the
update. So for the length of a chunk the state is a plain list, and the scalars are one array.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.envs.values import Array
from rollwright.experience.replay.room import size_of
from rollwright.experience.transition import Transition
from rollwright.training.compiling import sized
from rollwright.training.devices import Devices
from rollwright.training.feed import Feed
from rollwright.training.program import Program, State

_LARGE = 2**23  # bytes


class HostUpdater:
    """Holds a state's arrays, the policy's first."""

    def __init__(
        self, program: Program, state: State, feed: Feed | None, devices: Devices | None
    ) -> None:
        self.program, self._feed, self._devices = program, feed, devices
        self.arrays, self._structure = jax.tree.flatten(state)
        # Fresh memory for a large state costs page faults at each of a replay's many updates.
        self._must_copy = is_large = feed is not None and size_of(self.arrays) > _LARGE
        update = sized(_update, program.size, donated=(0, 1) if is_large else (1,), static=3)
        self._update = update.of(program, self._structure, devices and devices.mesh)

    def update(
        self, numbers: Array, rollout: Transition, key_words: Array
    ) -> tuple[dict[str, float], dict[str, Any], bool]:
        """The update's scalars and per-sample arrays, and whether it was sound."""
        if (feed := self._feed) is not None:
            feed.shelf.prepare(feed.writer, rollout)
        if self._must_copy:  # others may hold the arrays that the chunk began with
            self.arrays, self._must_copy = jax.device_put(self.arrays, may_alias=False), False
        self._update.refresh()
        given = numbers, rollout, key_words
        self.arrays, replay, (names, packed), samples = (
            self._update(self.arrays, feed and feed.shelf.contents, *given)
            if self._devices is None
            else self._devices.update(self._update, self.arrays, *given)
        )
        if feed is not None:
            feed.shelf.contents = replay
        sound, *scalars = np.asarray(packed).tolist()
        return dict(zip(names, scalars, strict=True)), samples, bool(sound)

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self.arrays)


def _update(
    program: Program,
    structure: Any,
    mesh: Any,
    arrays: Any,
    replay: Any,
    numbers: Any,
    rollout: Any,
    key: Any,
) -> Any:
    state = structure.unflatten(arrays)
    state, replay, learned = program.update(numbers, state, replay, rollout, key)
    names = dict.fromkeys(sorted(learned.scalars))
    packed = jnp.array([learned.sound, *map(learned.scalars.get, names)], jnp.float32)
    return jax.tree.leaves(state), replay, (names, packed), learned.samples
