"""Whatever a user passes as a callback, as a list of callbacks."""

from collections.abc import Callable, Iterator
from typing import Any

from rollwright.errors import SettingError
from rollwright.training.callbacks.base import BaseCallback, stops


class CallbackList(BaseCallback):
    """Several `callbacks` as one, called in order. A plain list does as well."""

    def __init__(self, callbacks: Any = None) -> None:
        super().__init__()
        self.callbacks: list[Any] = list(flatten(callbacks))

    # The loop takes a list apart. These serve one that is a child.

    def _init_callback(self) -> None:
        for each in self.callbacks:
            each.parent = self.parent
            each.init_callback(self.model)

    def _on_training_start(self) -> None:
        for each in self.callbacks:
            each.on_training_start(self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        for each in self.callbacks:
            each.on_rollout_start()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        super().update_locals(locals_)
        for each in self.callbacks:
            each.update_locals(locals_)

    def _on_step(self) -> bool:
        answers = [each.on_step() for each in self.callbacks]  # all, even after a stop
        return not any(map(stops, answers))

    def _on_rollout_end(self) -> None:
        for each in self.callbacks:
            each.on_rollout_end()

    def _on_training_end(self) -> None:
        for each in self.callbacks:
            each.on_training_end()


class _FromFunction(BaseCallback):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def _on_step(self) -> bool:
        return not stops(self._function(self.locals, self.globals))


def flatten(callback: Any) -> Iterator[Any]:
    """The callbacks in lists within lists. A function becomes one."""
    if type(callback).__name__ == "CallbackList":  # ours or SB3's
        callback = callback.callbacks
    if isinstance(callback, list | tuple):
        for each in callback:
            yield from flatten(each)
    elif isinstance(callback, type):
        raise SettingError(f"callback must be an instance: write {callback.__name__}().")
    elif hasattr(callback, "on_step"):
        if not hasattr(callback, "n_calls"):
            raise SettingError(f"{type(callback).__name__}.__init__ must call super().__init__().")
        yield callback
    elif callable(callback):
        yield _FromFunction(callback)
    elif callback is not None:
        raise SettingError(f"callback must be a BaseCallback, or a list of them, got {callback!r}.")
