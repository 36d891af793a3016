"""The loop's side of the callbacks: who is called at every step, and who between chunks."""

import contextlib
from collections.abc import Sequence
from typing import Any

from rollwright.callbacks.base import NEVER, STARTED, BaseCallback, ChunkCallback, flatten, stops
from rollwright.training.concurrency import Interrupted


class Dispatcher:
    """Calls the callbacks of one run.

    A child's steps come from its parent. All else that ours need, SB3's parents do not pass on, so
    it comes from here.
    """

    def __init__(self, callbacks: Any) -> None:
        self._callbacks = list(flatten(callbacks))
        self._built_in = [each for each in self._callbacks if isinstance(each, ChunkCallback)]
        # A user's subclass of a built-in callback may do anything, so it is called at every step.
        self._between_chunks = [
            each for each in self._built_in if type(each).__module__.startswith("rollwright.")
        ]
        self.stepwise = [each for each in self._callbacks if each not in self._between_chunks]
        self.children: list[BaseCallback] = []
        """Those of ours that other callbacks hold, once they have been started."""
        self._built_in_children: list[ChunkCallback] = []

    def start(self, model: Any) -> None:
        self._model = model
        started: list[BaseCallback] = []
        token = STARTED.set(started)
        try:
            for each in self._callbacks:
                each._is_child = False
                each.init_callback(model)
        finally:
            STARTED.reset(token)
        self.children = [each for each in started if each not in self._callbacks]
        for child in self.children:
            child._is_child = True
        self._built_in_children = [c for c in self.children if isinstance(c, ChunkCallback)]

    def on_training_start(self, locals_: dict[str, Any]) -> None:
        for each in (*self._callbacks, *self.children):
            if each in self._callbacks or not each._has_started:
                with contextlib.suppress(Interrupted):
                    each.on_training_start(dict(locals_), {})
        if self._model._engine.finished and not self.due_in():  # a signal cut its last work short
            _all_go_on(self._between_chunks, "on_step")

    def due_in(self) -> int:
        waiting = (child for child in self._built_in_children if child.is_waiting)
        return min((each.due_in() for each in (*self._between_chunks, *waiting)), default=NEVER)

    def on_rollout_start(self) -> None:
        _all_go_on(self.stepwise, "on_rollout_start")

    def update_locals(self, locals_: dict[str, Any]) -> None:
        for each in self._callbacks:
            each.update_locals(locals_)

    def on_each_step(self) -> bool:
        return _all_go_on(self.stepwise, "on_step")

    def on_rollout_end(self) -> None:
        _all_go_on(self.stepwise, "on_rollout_end")

    def on_chunk(self) -> bool:
        return _all_go_on(self._between_chunks, "on_step")

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        return _all_go_on(self._built_in, "on_pretraining", before, phase_ended=phase_ended)

    def on_settled(self) -> None:
        for each in (*self._built_in, *self._built_in_children):
            each.on_settled()

    def on_interrupt(self) -> list[str]:
        paths = [each.on_interrupt() for each in (*self._built_in, *self._built_in_children)]
        return list(filter(None, paths))

    def on_training_end(self) -> None:
        for each in (*self._callbacks, *self.children):
            if each in self._callbacks or each._has_started:
                with contextlib.suppress(Interrupted):
                    each.on_training_end()


def _all_go_on(callbacks: Sequence[Any], method: str, *args: Any, **kwargs: Any) -> bool:
    """All are called, even after one has asked to stop, or has given way to a signal."""
    going = True
    for each in callbacks:
        try:
            going &= not stops(getattr(each, method)(*args, **kwargs))
        except Interrupted:
            going = False
    return going
