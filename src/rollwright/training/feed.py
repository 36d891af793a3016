"""An agent's replay, kept in step with its driver.

Rows reach the replay at each update. Whoever looks at it sooner has the rollout so far `flush`ed
into it first. That changes no result: the same rows go in, in the same order.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.host.base import HostEnvs
from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.envs.stacking import Stacking
from rollwright.errors import SettingError
from rollwright.learners.base import ReplayLearner
from rollwright.maths.layout import Spaces
from rollwright.replay import files
from rollwright.replay.buffer import Buffer
from rollwright.replay.frames import Framing
from rollwright.replay.hindsight import Goals, HostGoals, goals_of, require_goals
from rollwright.replay.shelf import Shelf, plan_store
from rollwright.replay.store import Store
from rollwright.storage.checkpoint import Arrays
from rollwright.transition import Transition


class Feed:
    """Owns the buffer, and knows how much of the rollout is in it."""

    def __init__(self, learner: ReplayLearner, spaces: Spaces, seed: int, device: Any) -> None:
        self._learner, self._spaces, self._stacking = learner, spaces, Stacking()
        self._saved_framings: Sequence[Framing | None] = ()
        self.goals: Goals | None = None
        self.stored = 0
        """Rows of the current rollout that the buffer has."""
        self.writer = object()
        """Stands for the episodes under way."""
        shelf = Shelf(self._planned(), learner.replay, seed, device)
        self.buffer = Buffer._around(shelf, learner.n_steps, learner.gamma)

    @property
    def shelf(self) -> Shelf:
        return self.buffer._shelf

    def _planned(self) -> Store:
        learner = self._learner
        needs = (learner.buffer_size, learner.replay, learner.n_steps)
        store = plan_store(self._spaces, *needs, self._stacking, learner.optimize_memory_usage)
        pairs = itertools.zip_longest(store.framings, self._saved_framings)
        return dataclasses.replace(
            store, framings=tuple(new and (old or new) for new, old in pairs)
        )

    def use(self, learner: ReplayLearner) -> None:
        """Go on with other hyperparameters, moving the rows if those need another layout."""
        earlier, self._learner = self._learner, learner
        self.buffer.n_steps, self.buffer.gamma = learner.n_steps, learner.gamma
        if learner.replay is not earlier.replay:
            self._refit()

    def attach(self, envs: HostEnvs) -> None:
        """Take from these environments what the replay needs to know of them."""
        wrapper = find_vec_normalize(envs.given)
        if wrapper is not None and (wrapper.norm_obs or wrapper.norm_reward):
            raise SettingError(
                "A replay must hold raw transitions, which VecNormalize hides. "
                "Take that wrapper off, and pass normalize=True."
            )
        learner = self._learner
        takes_newest = learner.include_newest or getattr(learner, "mer", None)
        if takes_newest and envs.n_envs + learner.include_newest > learner.batch_size:
            raise SettingError(
                f"A batch of {learner.batch_size} has no room for the newest transitions of "
                f"{envs.n_envs} environments. Raise batch_size."
            )
        if (hindsight := self._learner.replay.hindsight) is not None:
            require_goals(self._spaces.observation)
            own = getattr(hindsight, "compute_reward", None)
            self.goals = self.buffer._goals = goals_of(envs) if own is None else HostGoals(own)
        if self.shelf.contents is None:
            self._stacking = envs.stacking
            self._refit()

    def _refit(self) -> None:
        shelf, store, parts = self.shelf, self._planned(), self._learner.replay
        if store != shelf.store or (parts.in_order and not shelf.parts.in_order):
            self.buffer._shelf = shelf.rebuilt(store, parts)
        else:
            shelf.use(parts)

    def flush(self, rollout: Transition | None) -> None:
        """Store the rows of the rollout so far that are not yet stored."""
        cursor = 0 if rollout is None else len(rollout.reward)
        if cursor > self.stored:
            index = np.minimum(np.arange(self._learner.rollout_length), cursor - 1)
            whole = jax.tree.map(lambda rows: rows[index], rollout)  # so that it compiles once
            self.shelf.write(self.writer, whole, self.stored, cursor)
        self.stored = cursor

    def swap(self, buffer: Buffer) -> None:
        """Learn from another buffer. Swapping back before any step leaves no trace."""
        if not isinstance(buffer, Buffer):
            raise SettingError(f"replay_buffer must be a rw.replay.Buffer, got {buffer!r:.60}.")
        store, parts = buffer._shelf.store, self._learner.replay
        self._spaces.require(store.spaces, "buffer")
        suits = store.planes == self._planned().planes and (
            parts.in_order or not any(store.framings)
        )
        if not suits or type(buffer._shelf.parts.sampler) is not type(parts.sampler):
            raise SettingError(
                "That buffer was made for other replay parts. Start from replay_buffer.fresh(), "
                "or copy its rows with replay_buffer.extend(buffer)."
            )
        self.buffer = buffer

    def before_steps(self) -> None:
        """Episodes go on in the current buffer only."""
        if self.shelf.writer is not self.writer:
            self.writer = object()  # which no other buffer has seen

    def pack(self) -> tuple[dict[str, Any], Iterable[Arrays]]:
        """The buffer, for a checkpoint."""
        layout, shards = files.pack(self.shelf)
        return {**layout, "open": self.shelf.writer is self.writer, "stored": self.stored}, shards

    def unpack(self, layout: Mapping[str, Any], shards: Iterable[Arrays], *, resumed: bool) -> None:
        """Take on a saved buffer: the one that this run was `resumed` with, or any other."""
        store, parts = files.saved_store(layout, self._spaces), self._learner.replay
        shelf = Shelf(store, parts, self.shelf.seed, self.shelf.device)
        files.unpack(layout, shards, shelf)
        self._saved_framings = store.framings if shelf.contents else ()
        if store != self._planned() or (parts.in_order and not layout["in_order"]):
            shelf = shelf.rebuilt(self._planned(), parts)
        elif resumed and layout["open"]:
            shelf.writer = self.writer
        self.buffer._shelf = shelf
        if resumed:
            self.stored = int(layout["stored"])
