"""The one training loop: advance by a chunk, log what happened, and call the callbacks."""

import collections

from rollwright.compilation import rounds
from rollwright.errors import EnvError
from rollwright.experience.transition import Episode
from rollwright.learners.replaying import Phase
from rollwright.training import pretraining
from rollwright.training.callbacks.dispatcher import Dispatcher
from rollwright.training.driver import Report
from rollwright.training.engine import Engine
from rollwright.training.logs.logger import PRETRAINING_KEY
from rollwright.training.signals import DeferredSignals

_FIRST_PACE = 16  # steps in a chunk, until one has been timed


class Loop:
    """Runs an engine to the end of its run, a callback's stop, or a signal."""

    def __init__(self, engine: Engine, callbacks: Dispatcher) -> None:
        self._engine, self._callbacks = engine, callbacks
        self._pace = _FIRST_PACE
        self._last_tick = engine.runner.now()
        self._first_step, self._first_second = engine.run.num_timesteps, engine.run.seconds
        self._unlogged: dict[str, float] | None = None
        self._in_rollout = False

    def run(self, signals: DeferredSignals) -> None:
        """Train. However this ends, every step that was taken has been counted and kept."""
        engine, callbacks = self._engine, self._callbacks
        rounds.renew()
        engine.logger.settle(engine.run.num_timesteps)
        callbacks.on_settled()
        going = True
        while going and (phase := engine.phase) and signals.received is None:
            going = self._pretrain(phase)
        while going and not engine.finished and signals.received is None:
            is_stepwise = callbacks.stepwise and callbacks.due_in()  # 0 is a call that is owed
            going = self._one_step() if is_stepwise else self._one_chunk()
            if engine.finished and self._unlogged is not None and engine.run.log_interval:
                self._record(self._unlogged, engine.run.num_timesteps)
            going &= callbacks.on_chunk()
            engine.logger.settle(engine.run.num_timesteps)
            engine.logger.tick(engine.run.num_timesteps, engine.run.total_timesteps)
            callbacks.on_settled()

    def _pretrain(self, phase: Phase) -> bool:
        engine, run, logger = self._engine, self._engine.run, self._engine.logger
        before = run.pretraining_steps
        scalars = pretraining.advance(engine, phase)
        self._time()
        if run.log_interval:
            logger.record_row({f"{phase.name}/{name}": value for name, value in scalars.items()})
        going = self._callbacks.on_pretraining(before, phase_ended=engine.phase != phase)
        if logger.name_to_value:
            logger.record_row({PRETRAINING_KEY: run.pretraining_steps})
        logger.settle(run.num_timesteps)
        logger.tick(run.pretrained[phase.name], phase.steps, phase.name)
        self._callbacks.on_settled()
        return going

    def _time(self) -> None:
        now = self._engine.runner.now()
        self._engine.run.seconds += now - self._last_tick
        self._last_tick = now

    def _one_chunk(self) -> bool:
        engine = self._engine
        steps = min(engine.steps_left, engine.attached.max_steps, self._callbacks.due_in())
        began, warm_up = engine.runner.now(), engine.warm_up_left
        self._advance(min(steps, self._pace, warm_up or steps))
        if warm_up and not engine.warm_up_left:
            self._pace = _FIRST_PACE  # steps are about to cost far more
        elif steps >= self._pace:
            scale = engine.runner.chunk_seconds / max(engine.runner.now() - began, 1e-6)
            self._pace = max(round(self._pace * min(scale, 4)), 1)
        return True

    def _one_step(self) -> bool:
        """In SB3's order: the step, `on_step`, `on_rollout_end`, and only then the update."""
        engine, callbacks = self._engine, self._callbacks
        going = True
        try:
            if engine.attached.cursor < engine.learner.rollout_length:
                if not self._in_rollout:
                    callbacks.on_rollout_start()
                    self._in_rollout = True
                episodes = self._advance(1, hold_last_update=True).episodes
                callbacks.update_locals(engine.open_step(episodes))
                going = callbacks.on_each_step()
            if is_full := engine.attached.cursor == engine.learner.rollout_length:
                callbacks.on_rollout_end()
        finally:
            engine.close_step()
        if is_full:
            self._in_rollout = False
            self._advance(0)
        return going

    def _advance(self, steps: int, *, hold_last_update: bool = False) -> Report:
        engine, run = self._engine, self._engine.run
        first_step, first_second = run.num_timesteps, run.seconds
        report, update_steps = engine.advance(steps, hold_last_update=hold_last_update)
        self._time()

        engine.logger.write_episodes(report.episodes)
        episodes = collections.deque(report.episodes)
        for step, scalars in zip(update_steps, report.updates, strict=False):
            self._count(episodes, until=step)
            run.iterations += 1
            run.n_updates += int(scalars.get("n_updates", 1))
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
        return report

    def _count(self, episodes: collections.deque[Episode], until: float) -> None:
        while episodes and episodes[0].step <= until:
            self._engine.run.add(episodes.popleft(), self._engine.settings.stats_window_size)

    def _record(self, scalars: dict[str, float], step: int, seconds_ago: float = 0.0) -> None:
        run, logger = self._engine.run, self._engine.logger
        seconds, trained = run.seconds - seconds_ago, scalars.pop("n_updates", 1)
        row = {
            **run.means(),
            "time/iterations": run.iterations,
            "time/episodes": run.episodes,
            "time/fps": int((step - self._first_step) / max(seconds - self._first_second, 1e-9)),
            "time/time_elapsed": round(seconds, 3),
            "train/n_updates": run.n_updates,
            **{name: value for name, value in scalars.items() if "/" in name},
            **{f"train/{name}": scalars[name] for name in scalars if trained and "/" not in name},
        }
        logger.record_row(row)
        self._unlogged = None
