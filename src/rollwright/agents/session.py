"""One call of `learn` or `resume`: its callbacks and sinks, their saved state, and signals."""

import collections
import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.agents.saving import LONGEST_RUN
from rollwright.errors import SettingError
from rollwright.learners.learner import Learner
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.checkpoint import interpreting
from rollwright.training.callbacks.dispatcher import Dispatcher
from rollwright.training.callbacks.lists import CallbackList
from rollwright.training.engine import Engine
from rollwright.training.logs.console import Console, ProgressBar
from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tensorboard import EVENTS, TensorBoard, numbered_folder
from rollwright.training.loop import Loop
from rollwright.training.signals import DeferredSignals
from rollwright.training.threads import Turns

_OWED = "owed"
_EPISODES_A_ROW = 4  # as in SB3


class Logging(NamedTuple):
    """How often a run writes a row."""

    interval: int | None
    unit: str

    @classmethod
    def of(cls, learner: Learner, log_interval: Any, log_every: Any, updates: int) -> "Logging":
        """From the arguments of `learn`. By default, a learner with no replay logs by `updates`."""
        interval = checks.count(1, LONGEST_RUN)
        if log_every is not None:
            if log_interval != -1:
                raise SettingError("Give one of log_interval and log_every.")
            return cls(checked("log_every", log_every, interval), "steps")
        unit = learner.log_unit
        if log_interval == -1:
            return cls(_EPISODES_A_ROW if unit == "episodes" else updates, unit)
        return cls(checked("log_interval", log_interval, checks.optional(interval)), unit)

    def begin(self, engine: Engine, name: str, *, fresh: bool) -> None:
        """Log the engine's run like this; for TensorBoard, in a folder with this name."""
        run, parent = engine.run, engine.settings.tensorboard_log
        run.log_interval, run.log_unit = self
        run.log_is_due(run.num_timesteps)
        run.tensorboard_folder = None
        if parent is not None:
            run.tensorboard_folder = str(numbered_folder(parent, name, fresh=fresh))


def keep_log_within(engine: Engine, name: str) -> None:
    """For a resume: TensorBoard's folder stays only if it is within `tensorboard_log`."""
    run, parent = engine.run, engine.settings.tensorboard_log
    if parent is None:
        run.tensorboard_folder = None
    elif not _is_within(run.tensorboard_folder, parent):
        run.tensorboard_folder = str(numbered_folder(parent, name, fresh=True))


def is_own_log(manifest: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's `tensorboard_log` holds the very file of events that its run began.

    That file's name is random, so a stranger's checkpoint cannot name one of this user's.
    """
    parent, folder = manifest["agent"]["tensorboard_log"], manifest["run"]["tensorboard_folder"]
    if parent is None or not _is_within(folder, parent):
        return False
    names = (
        Path(state["name"]).name
        for kind, state in manifest["companions"].items()
        if kind.startswith(f"{TensorBoard.__name__}.")
    )
    return any(name.startswith(EVENTS) and os.path.isfile(Path(folder, name)) for name in names)  # noqa: PTH113 - never raises


def _is_within(folder: str | None, parent: str) -> bool:
    if folder is None or not Path(folder).is_relative_to(parent):
        return False
    inner = Path(folder).relative_to(parent)
    return not inner.is_absolute() and ".." not in inner.parts


class Session:
    """The companions of a run. They are matched to saved state by class and order."""

    def __init__(
        self, callback: Any = None, sinks: Sequence[Sink] = (), progress_bar: bool = False
    ) -> None:
        self.callbacks = CallbackList(callback)
        self.sinks: list[Any] = list(sinks) if isinstance(sinks, list | tuple) else [sinks]
        self.progress_bar: bool = checked("progress_bar", progress_bar, checks.flag)
        self.states: dict[str, Any] = {}
        self._live: dict[str, Any] = {}
        for sink in self.sinks:
            if not isinstance(sink, Sink):
                raise SettingError(f"sinks must hold instances of rw.sinks.Sink, got {sink!r}.")

    def continued(
        self, callback: Any, sinks: Sequence[Sink] | None, progress_bar: bool | None
    ) -> "Session":
        """The next one of the same run. What is None stays as it is."""
        later = Session(
            self.callbacks if callback is None else callback,
            self.sinks if sinks is None else sinks,
            self.progress_bar if progress_bar is None else progress_bar,
        )
        later.states = self.states
        return later

    @property
    def is_owed(self) -> bool:
        """Whether a signal cut short some callback's work, such as the last evaluation."""
        return bool(self.states.get(_OWED))

    def companion_states(self) -> dict[str, Any]:
        """What each companion wants in a checkpoint. That of absent ones is carried along."""
        self.states |= {name: each.state() for name, each in self._live.items()}
        return self.states

    def run(self, model: Any, engine: Engine, conductor: Any, turns: Turns) -> None:
        """Train, after giving the companions back their `states`. A conductor is called first."""
        callbacks = Dispatcher([conductor, self.callbacks])
        for name in (name for name in vars(Dispatcher) if name.startswith("on_")):
            # Wherever a callback could save, so can another thread.
            setattr(callbacks, name, turns.offered_during(getattr(callbacks, name)))
        with DeferredSignals() as signals, contextlib.ExitStack() as stack:
            engine.learning = True
            stack.callback(setattr, engine, "learning", False)
            stack.callback(engine.inputs.pause)
            stack.callback(engine.flush)
            callbacks.start(model)
            self._open(engine, callbacks.children, stack)
            engine.tabulate()
            callbacks.on_training_start(
                {"self": model, "total_timesteps": engine.run.total_timesteps}
            )
            Loop(engine, callbacks).run(signals)
            self.states[_OWED] = signals.received is not None and not callbacks.due_in()
            saved = callbacks.on_interrupt() if signals.received else []
            callbacks.on_training_end()
            engine.logger.settle(engine.run.num_timesteps)
        if signals.received:
            where = f", and saved to {saved[0]}" if saved else ""
            print(f"Interrupted at step {engine.run.num_timesteps:,}{where}.", file=sys.stderr)
        how = f"rw.load({saved[0]!r}).resume()" if saved else "model.resume()"
        signals.deliver(f"To go on: {how}")

    def _open(self, engine: Engine, children: list[Any], stack: contextlib.ExitStack) -> None:
        sinks = list(self.sinks)
        if engine.run.tensorboard_folder is not None:
            sinks.append(TensorBoard(engine.run.tensorboard_folder))
        sinks += [Console()] if engine.settings.verbose else []
        sinks += [ProgressBar()] if self.progress_bar else []

        companions, seen = {}, collections.Counter[str]()
        for each in (*self.callbacks.callbacks, *children, *sinks):
            kind = type(each).__name__
            name, seen[kind] = f"{kind}.{seen[kind]}", seen[kind] + 1
            if not (isinstance(each, Sink) or hasattr(each, "restore")):
                continue  # one of SB3's own
            if name in self.states:
                with interpreting(f"The saved state of {kind}"):
                    (each.open if isinstance(each, Sink) else each.restore)(self.states[name])
            elif isinstance(each, Sink):
                each.open(None)
            if isinstance(each, Sink):
                stack.callback(each.close)
            companions[name] = each
        self._live, engine.logger.sinks = companions, sinks
        stack.callback(self._let_go, engine)

    def _let_go(self, engine: Engine) -> None:
        self.companion_states()
        self._live, engine.logger.sinks = {}, []
