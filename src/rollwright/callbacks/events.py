"""Callbacks that call a child, and those that show the log."""

import math
from typing import Any

from rollwright.logging.displays import ProgressBar
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import manifests
from rollwright.training.callbacks import NEVER, BaseCallback, CallbackList, PeriodicCallback, stops


class EventCallback(BaseCallback):
    """A parent. Subclass it, and return `self._on_event()` from `_on_step` to call its child.

    Args:
        callback: The child: any callback, a function of `(locals, globals)`, or a list.
        verbose: How much to print.
    """

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose=verbose)
        self.callback = as_child(callback, self)
        """The child, or None."""

    def _on_event(self) -> bool:
        """Call the child, and say whether training should go on."""
        return self.callback is None or not stops(self.callback.on_step())

    def _children(self) -> list[Any]:
        return [] if self.callback is None else [self.callback]

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        for child in self._children():
            child.parent = self
            child.init_callback(model)

    def _on_training_start(self) -> None:
        for child in self._children():
            child.on_training_start(self.locals, self.globals)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in self._children():
            child.update_locals(locals_)

    def _on_training_end(self) -> None:
        for child in self._children():
            child.on_training_end()


def as_child(callback: Any, parent: BaseCallback) -> Any:
    """One callback, or None."""
    if callback is None:
        return None
    child = callback if hasattr(callback, "n_calls") else CallbackList(callback)
    child.parent = parent
    return child


class EveryNTimesteps(EventCallback, PeriodicCallback):
    """Call a child whenever `n_steps` total steps have passed since its last call.

    Training runs at full speed in between, and the call follows any update at that step.

    Args:
        n_steps: The least number of total steps between two calls.
        callback: The child: any callback, a function of `(locals, globals)`, or a list.
    """

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(callback)
        self.n_steps = (
            n_steps if n_steps == math.inf else checked("n_steps", n_steps, checks.number())
        )
        """It may be assigned."""
        self.last_time_trigger = 0
        """The total steps at the child's latest call."""

    def init_callback(self, model: Any) -> None:
        if model.num_timesteps < self.last_time_trigger:  # this is another run
            self.last_time_trigger = 0
        super().init_callback(model)

    def due_in(self) -> int:
        ahead = self.last_time_trigger + self.n_steps - self.model.num_timesteps
        return max(math.ceil(min(ahead / self.model.n_envs, NEVER)), 1)

    def _on_step(self) -> bool:
        if self.num_timesteps - self.last_time_trigger < self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()

    def state(self) -> dict[str, Any]:
        return {**super().state(), "last_time_trigger": self.last_time_trigger}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.last_time_trigger = manifests.count(state["last_time_trigger"], "last_time_trigger")


class LogEveryNTimesteps(EveryNTimesteps):
    """Write a row of the log every `n_steps` total steps, even inside a rollout.

    To have no other rows, pass `log_interval=None` to `learn`.
    """

    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, None)

    def _on_event(self) -> bool:
        self.model.dump_logs()
        return True


class ProgressBarCallback(PeriodicCallback):
    """Show what `learn(progress_bar=True)` does."""

    def __init__(self) -> None:
        super().__init__()

    def _on_training_start(self) -> None:
        if not any(isinstance(sink, ProgressBar) for sink in self.logger.sinks):
            self.logger.add_sink(ProgressBar())
