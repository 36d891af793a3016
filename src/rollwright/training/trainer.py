"""One call of `learn` or `resume`: its loop of chunks, with its callbacks, sinks and signals."""

import collections
import contextlib
import copy
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.compilation import devices, sharing
from rollwright.errors import EnvError, SettingError
from rollwright.learners.base import Learner, Phase
from rollwright.logging.displays import EVENTS, ProgressBar, TensorBoard, numbered_folder
from rollwright.logging.formats import HumanOutputFormat, TensorBoardOutputFormat
from rollwright.logging.logger import PRETRAINING_KEY, Sink, update_row
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.checkpoint import interpreting
from rollwright.training.callbacks import CallbackList, Dispatcher, may_overwrite_its_state
from rollwright.training.concurrency import DeferredSignals, Turns
from rollwright.training.driver import ChunkOutput
from rollwright.training.engine import Engine
from rollwright.training.lazy_locals import RunLocals
from rollwright.training.progress import LONGEST_RUN
from rollwright.training.stepwise import Stepper
from rollwright.transition import Episode

_FIRST_PACE = 16  # steps in a chunk, until one has been timed
_EPISODES_A_ROW = 4  # as in SB3
_TICK_SECONDS = 0.2  # between ticks, while single steps give the sinks nothing to flush
_OWED = "owed"


class Trainer:
    """Runs an engine in chunks, to the end of its run, a callback's stop, or a signal.

    Its companions, the callbacks and sinks, are matched to saved state by class and order.
    """

    def __init__(
        self,
        engine: Engine,
        callback: Any = None,
        sinks: Sequence[Sink] = (),
        progress_bar: bool = False,
    ) -> None:
        self.callbacks = CallbackList(callback)
        self.sinks: list[Any] = list(sinks) if isinstance(sinks, list | tuple) else [sinks]
        self.progress_bar: bool = checked("progress_bar", progress_bar, checks.flag)
        self.states: dict[str, Any] = {}
        self._engine, self._dispatcher = engine, Dispatcher([])
        self._live: dict[str, Any] = {}
        self._unlogged: dict[str, float] | None = None
        self._first_step, self._first_second = 0, 0.0
        self._locals = RunLocals(engine, None, None)
        for sink in self.sinks:
            if not isinstance(sink, Sink):
                raise SettingError(f"sinks must hold instances of rw.sinks.Sink, got {sink!r}.")

    def continued(
        self, callback: Any, sinks: Sequence[Sink] | None, progress_bar: bool | None
    ) -> "Trainer":
        """The next one of the same run. What is None stays as it is."""
        later = Trainer(
            self._engine,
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

    def run(self, model: Any, regime_callback: Any, turns: Turns) -> None:
        """Train, after giving the companions back their `states`. A regime is called first."""
        engine = self._engine
        callbacks = self._dispatcher = Dispatcher([regime_callback, self.callbacks])
        for name in vars(Dispatcher):
            if name.startswith("on_"):  # wherever a callback could save, so can another thread
                setattr(callbacks, name, turns.offered_during(getattr(callbacks, name)))
        with DeferredSignals() as signals, contextlib.ExitStack() as stack:
            stack.enter_context(devices.computing_on(engine.device))
            engine.learning = True
            stack.callback(setattr, engine, "learning", False)
            stack.callback(engine.inputs.pause)
            stack.callback(engine.flush)
            sinks = self._choose_outputs()
            stack.callback(engine.logger.end_run)
            self._first_step, self._first_second = engine.run.num_timesteps, engine.run.seconds
            callbacks.start(model)
            self._open(sinks, stack)
            engine.tabulate()
            self._start(model)
            self._loop(signals)
            self.states[_OWED] = signals.received is not None and not callbacks.due_in()
            saved = callbacks.on_interrupt() if signals.received else []
            callbacks.on_training_end()
            engine.logger.settle(engine.run.num_timesteps)
        if signals.received:
            where = f", and saved to {saved[0]}" if saved else ""
            print(f"Interrupted at step {engine.run.num_timesteps:,}{where}.", file=sys.stderr)
        how = f"rw.load({saved[0]!r}).resume()" if saved else "model.resume()"
        signals.deliver(f"To go on: {how}")

    def run_until(self, stop: int) -> None:
        """Train up to a step within another agent's run, which minds callbacks and signals."""
        run, self._engine.logger.sinks = self._engine.run, self.sinks
        self._first_step, self._first_second = run.num_timesteps, run.seconds
        self._loop(DeferredSignals(), stop)

    def dump_logs(self) -> None:
        """Write a row now, with the metrics of the latest update unless a row has had them."""
        step = self._engine.run.num_timesteps
        self._record(self._unlogged or {}, step)
        self._engine.logger.settle(step)

    def _choose_outputs(self) -> list[Sink]:
        """Give the logger its formats, and return the sinks. As in SB3, `set_logger` overrides."""
        engine, sinks = self._engine, list(self.sinks)
        if engine.run.tensorboard_folder is not None and not engine.logger.is_adopted:
            sinks.append(TensorBoard(engine.run.tensorboard_folder))
        boards = [sink for sink in sinks if type(sink) is TensorBoard]
        formats: list[Any] = [HumanOutputFormat(sys.stdout)] if engine.settings.verbose else []
        formats += map(TensorBoardOutputFormat.of, boards)
        engine.logger.begin_run(formats, boards, formats[-1].writer.log_dir if boards else None)
        return sinks + ([ProgressBar()] if self.progress_bar else [])

    def _open(self, sinks: list[Sink], stack: contextlib.ExitStack) -> None:
        companions, seen = {}, collections.Counter[str]()
        for each in (*self.callbacks.callbacks, *self._dispatcher.children, *sinks):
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
        self._live, self._engine.logger.sinks = companions, sinks
        stack.callback(self._let_go)

    def _start(self, model: Any) -> None:
        """A callback whose `_on_training_start` sets up its state gets the saved one again."""
        saved = [
            (each, copy.deepcopy(self.states[name]))
            for name, each in self._live.items()
            if name in self.states and may_overwrite_its_state(each)
        ]
        self._locals = RunLocals(self._engine, model, self.callbacks)
        self._dispatcher.on_training_start(self._locals.at_start(progress_bar=self.progress_bar))
        for each, state in saved:
            each.restore(state)

    def _let_go(self) -> None:
        self.companion_states()
        self._live = {}

    # The loop

    def _loop(self, signals: DeferredSignals, stop: int = LONGEST_RUN) -> None:
        """However this ends, every step that was taken has been counted and kept."""
        engine, run, callbacks = self._engine, self._engine.run, self._dispatcher
        self._pace, self._last_tick = _FIRST_PACE, engine.executor.now()
        self._in_rollout, self._next_tick = False, 0.0
        stepper = Stepper(engine, callbacks.due_in)
        sharing.renew()
        engine.logger.settle(run.num_timesteps)
        callbacks.on_settled()
        going = True
        while going and (phase := engine.phase) and signals.received is None:
            going = self._pretrain(phase)
        while (
            going and not engine.finished and run.num_timesteps < stop and signals.received is None
        ):
            is_stepwise = callbacks.stepwise and callbacks.due_in()  # 0 is a call that is owed
            going = self._one_step(stepper) if is_stepwise else self._one_chunk(stop)
            if engine.finished and self._unlogged is not None and run.log_interval:
                self._record(self._unlogged, run.num_timesteps)
            going &= not callbacks.has_periodic or callbacks.on_chunk()
            engine.logger.settle(run.num_timesteps)
            if not (is_stepwise and going and run.seconds < self._next_tick) or engine.finished:
                engine.logger.tick(run.num_timesteps, run.total_timesteps)
                self._next_tick = run.seconds + _TICK_SECONDS
            if callbacks.has_periodic:
                callbacks.on_settled()

    def _pretrain(self, phase: Phase) -> bool:
        engine, run, logger = self._engine, self._engine.run, self._engine.logger
        before = run.pretraining_steps
        scalars = engine.pretrain(phase)
        self._time()
        if run.log_interval:
            logger.record_row({f"{phase.name}/{name}": value for name, value in scalars.items()})
        going = self._dispatcher.on_pretraining(before, phase_ended=engine.phase != phase)
        if logger.has_values:
            logger.record_row({PRETRAINING_KEY: run.pretraining_steps})
        logger.settle(run.num_timesteps)
        logger.tick(run.pretrained[phase.name], phase.steps, phase.name)
        self._dispatcher.on_settled()
        return going

    def _time(self) -> None:
        now = self._engine.executor.now()
        self._engine.run.seconds += now - self._last_tick
        self._last_tick = now

    def _one_chunk(self, stop: int) -> bool:
        engine = self._engine
        steps = min(engine.steps_left, engine.attached.max_steps, self._dispatcher.due_in())
        steps = min(steps, -((engine.run.num_timesteps - stop) // engine.attached.envs.n_envs))
        began, warm_up = engine.executor.now(), engine.warm_up_left
        first = engine.run.num_timesteps, engine.run.seconds
        self._note(*engine.advance(min(steps, self._pace, warm_up or steps)), *first)
        if warm_up and not engine.warm_up_left:
            self._pace = _FIRST_PACE  # steps are about to cost far more
        elif steps >= self._pace:
            scale = engine.executor.chunk_seconds / max(engine.executor.now() - began, 1e-6)
            self._pace = max(round(self._pace * min(scale, 4)), 1)
        return True

    def _one_step(self, stepper: Stepper) -> bool:
        """In SB3's order: the step, `on_step`, `on_rollout_end`, and only then the update."""
        engine, run, callbacks = self._engine, self._engine.run, self._dispatcher
        going, length = True, engine.attached.spec.n_steps
        try:
            if engine.attached.cursor < length:
                if not self._in_rollout:
                    callbacks.on_rollout_start()
                    self._in_rollout = True
                report = stepper.step()
                self._note(report, (), run.num_timesteps, run.seconds)
                callbacks.update_locals(engine.open_step(report.episodes))
                going = callbacks.on_each_step()
            if is_full := engine.attached.cursor == length:
                self._locals.is_rollout_end = True
                callbacks.on_rollout_end()
        finally:
            self._locals.is_rollout_end = False
            engine.close_step()
        if is_full:
            self._in_rollout = False
            step = run.num_timesteps
            self._note(stepper.update(), [step], step, run.seconds)
        return going

    def _note(
        self, report: ChunkOutput, update_steps: Sequence[int], first_step: int, first_second: float
    ) -> None:
        """Count and log what has happened since that step and second, and raise any error."""
        engine, run = self._engine, self._engine.run
        self._time()
        if not (report.episodes or report.updates) and report.error is None:
            return

        if report.episodes:
            engine.logger.write_episodes(report.episodes)
            self._locals.episodes, self._next_tick = report.episodes, 0.0
        episodes = collections.deque(report.episodes)
        for step, scalars in zip(update_steps, report.updates, strict=False):
            self._count(episodes, until=step)
            run.iterations += 1
            if taken := int(scalars.get("n_updates", 1)):
                run.n_updates += taken
                engine.logger.last_update = scalars, run.n_updates
            self._unlogged = scalars
            if run.log_is_due(step):
                later = (run.num_timesteps - step) / max(run.num_timesteps - first_step, 1)
                self._record(scalars, step, seconds_ago=later * (run.seconds - first_second))
                if step < run.num_timesteps:  # at the chunk's end, callbacks may add to the row
                    engine.logger.settle(step)
        self._count(episodes, until=float("inf"))

        if report.error is not None:
            engine.logger.settle(run.num_timesteps)
            if isinstance(report.error, EnvError):
                stopped = "Training stopped before any update used that step."
                report.error.detail = f"{stopped} {report.error.detail}"
            raise report.error

    def _count(self, episodes: collections.deque[Episode], until: float) -> None:
        while episodes and episodes[0].step <= until:
            self._engine.run.add(episodes.popleft(), self._engine.settings.stats_window_size)

    def _record(self, scalars: dict[str, float], step: int, seconds_ago: float = 0.0) -> None:
        run, logger = self._engine.run, self._engine.logger
        seconds = run.seconds - seconds_ago
        row = {
            **run.means(),
            "time/iterations": run.iterations,
            "time/episodes": run.episodes,
            "time/fps": int((step - self._first_step) / max(seconds - self._first_second, 1e-9)),
            "time/time_elapsed": round(seconds, 3),
            **update_row(scalars, run.n_updates),
        }
        logger.record_row(row)
        self._unlogged, self._next_tick = None, 0.0


class Logging(NamedTuple):
    """How often a run writes a row."""

    interval: int | None
    unit: Any

    @classmethod
    def of(cls, learner: Learner, log_interval: Any, log_every: Any) -> "Logging":
        """From the arguments of `learn`."""
        interval = checks.count(1, LONGEST_RUN)
        if log_every is not None:
            if log_interval != -1:
                raise SettingError("Give one of log_interval and log_every.")
            return cls(checked("log_every", log_every, interval), "steps")
        unit = learner.log_unit
        if log_interval == -1:
            rollouts = getattr(learner, "rollouts_per_log_row", 1)
            return cls(_EPISODES_A_ROW if unit == "episodes" else rollouts, unit)
        return cls(checked("log_interval", log_interval, checks.optional(interval)), unit)

    def begin(self, engine: Engine, name: str, *, fresh: bool) -> None:
        """Log the engine's run like this; for TensorBoard, in a folder with this name."""
        run, parent = engine.run, engine.settings.tensorboard_log
        run.log_interval, run.log_unit = self
        engine.logger.run_name = name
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
