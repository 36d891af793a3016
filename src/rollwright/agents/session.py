"""One call of `learn` or `resume`: its callbacks and sinks, their saved state, and signals."""

import collections
import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from rollwright.errors import SettingError
from rollwright.training.callbacks.base import CallbackList
from rollwright.training.engine import Engine
from rollwright.training.logs.console import Console, ProgressBar
from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tensorboard import TensorBoard
from rollwright.training.loop import Loop
from rollwright.training.signals import DeferredSignals


class Session:
    """The companions of a run. They are matched to saved state by class and order."""

    def __init__(
        self, callback: Any = None, sinks: Sequence[Sink] = (), progress_bar: bool = False
    ) -> None:
        self.callbacks = CallbackList(callback)
        self.sinks = [sinks] if isinstance(sinks, Sink) else list(sinks)
        self.progress_bar = progress_bar
        self.states: dict[str, Any] = {}
        self._live: dict[str, Any] = {}
        for sink in self.sinks:
            if not isinstance(sink, Sink):
                raise SettingError(f"sinks must hold instances of rw.sinks.Sink, got {sink!r}.")

    def companion_states(self) -> dict[str, Any]:
        """What each companion wants in a checkpoint. That of absent ones is carried along."""
        self.states |= {name: each.state() for name, each in self._live.items()}
        return self.states

    def run(self, model: Any, engine: Engine, conductor: Any) -> None:
        """Train, after giving the companions back their `states`. A conductor is called first."""
        callbacks = CallbackList([conductor, self.callbacks])
        with DeferredSignals() as signals, contextlib.ExitStack() as stack:
            engine.learning = True
            stack.callback(setattr, engine, "learning", False)
            stack.callback(engine.flush)
            callbacks.start(model)
            self._open(engine, stack)
            engine.tabulate()
            callbacks.on_training_start(
                {"self": model, "total_timesteps": engine.run.total_timesteps}
            )
            Loop(engine, callbacks).run(signals)
            saved = callbacks.on_interrupt() if signals.received else []
            callbacks.on_training_end()
            engine.logger.settle(engine.run.num_timesteps)
        if signals.received:
            where = f", and saved to {saved[0]}" if saved else ""
            print(f"Interrupted at step {engine.run.num_timesteps:,}{where}.", file=sys.stderr)
        how = f"rw.load({saved[0]!r}).resume()" if saved else "model.resume()"
        signals.deliver(f"To go on: {how}")

    def _open(self, engine: Engine, stack: contextlib.ExitStack) -> None:
        sinks = list(self.sinks)
        if engine.run.tensorboard_folder is not None:
            sinks.append(TensorBoard(engine.run.tensorboard_folder))
        sinks += [Console()] if engine.settings.verbose else []
        sinks += [ProgressBar()] if self.progress_bar else []

        companions, seen = {}, collections.Counter[str]()
        for each in (*self.callbacks.callbacks, *sinks):
            kind = type(each).__name__
            name, seen[kind] = f"{kind}.{seen[kind]}", seen[kind] + 1
            if isinstance(each, Sink):
                each.open(self.states.get(name))
                stack.callback(each.close)
            elif not hasattr(each, "restore"):
                continue  # one of SB3's own
            elif name in self.states:
                each.restore(self.states[name])
            companions[name] = each
        self._live, engine.logger.sinks = companions, sinks
        stack.callback(self._let_go, engine)

    def _let_go(self, engine: Engine) -> None:
        self.companion_states()
        self._live, engine.logger.sinks = {}, []
