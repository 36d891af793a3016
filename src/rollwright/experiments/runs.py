"""Training in a run folder: from the start, or from its newest checkpoint."""

import contextlib
import itertools
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import agent_class, load, make_agent
from rollwright.callbacks.checkpoints import (
    CheckpointCallback,
    SaveBest,
    SaveChampion,
    prune_checkpoints,
    saved_checkpoints,
)
from rollwright.callbacks.evaluating import EvalCallback
from rollwright.callbacks.sequence import TaskSequence
from rollwright.errors import SettingError
from rollwright.evaluation.evaluate import Evaluation
from rollwright.experiments.config import Config
from rollwright.experiments.curve import plot_curve, preparing_to_draw
from rollwright.experiments.references import Code, as_data, objects
from rollwright.experiments.run_folder import CHECKPOINT_PREFIX, RunFolder
from rollwright.experiments.trained import (
    Vector,
    environment,
    explores_in_evaluation,
    name_of,
    task_environment,
)
from rollwright.logging.displays import EVENTS, TensorBoard
from rollwright.logging.logger import STEP_KEY, Sink
from rollwright.logging.tables import CSV, EpisodeCSV, read_rows
from rollwright.storage.atomic import refresh, remove, replacing
from rollwright.training.callbacks import NEVER, PeriodicCallback

_MOST_LOG_ROWS = 1000


class Halted(BaseException):
    """Ends a run that was asked to halt, once it has been saved."""


def build(config: Config, folder: RunFolder | None = None) -> Agent:
    """A new agent. For a folder, that has the state of any agent that the run fine-tunes."""
    config.require_code()
    algorithm, env = objects(config.algorithm), environment(config)
    config = config.replace(backend=Vector.of(config).agents_backend)
    settings = objects(config.settings)
    if folder is None or config.run.start_from is None:
        model = make_agent(algorithm, env, **settings)
    else:
        start = folder.start if folder.start.is_file() else Path(config.run.start_from)
        settings = {**objects(as_data(config.settings, keep_code=True)), "with_replay": False}
        if settings.get("policy_kwargs", {}).get("optimizer_class", "") is None:
            del settings["policy_kwargs"]["optimizer_class"]  # naming one starts SB3's anew
        if isinstance(config.algorithm, Code) or agent_class(algorithm) is Agent:
            model = load(start, env, learner=algorithm, **settings)
        else:
            model = agent_class(algorithm).load(start, env, **settings)
    if not (config.run.steps or model.total_pretraining_steps):
        model.close()
        raise SettingError(f"steps must be at least 1: {config.algorithm} has no offline phase.")
    return model


class Training:
    """One agent with the callbacks and sinks that fill its folder, which the caller has claimed.

    Whatever belongs to a step is written before that step's checkpoint, so a run may be killed at
    any moment. A `display` takes the place of the progress bar, and `should_halt` is asked between
    chunks.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        model: Agent,
        display: Sink | None = None,
        should_halt: Callable[[], bool] = lambda: False,
    ) -> None:
        self._folder, self._config, self._model = folder, config, model
        self._display, self._should_halt = display, should_halt
        run = config.run
        tenth = math.ceil(max(run.steps, model.total_pretraining_steps, 1) / 10)
        self._own_callbacks = objects(run.callback)
        self._checkpoints = CheckpointCallback(
            save_path=folder.checkpoints,
            name_prefix=CHECKPOINT_PREFIX,
            every=tenth if run.checkpoint_every is None else run.checkpoint_every or NEVER,
            keep=run.keep_checkpoints,
            at_start=True,
        )
        self._best: PeriodicCallback | None = None
        """What writes best.zip, unless the evaluations do."""
        if run.best_by_training:
            self._best = SaveBest(folder.best, math.ceil(tenth / 10))
        elif config.settings.get("match_every") and not run.best_by:
            self._best = SaveChampion(folder.best)
        self._evaluations = self._sequence = None
        self._tasks_written = -1
        if run.tasks:
            self._sequence = TaskSequence(
                [task_environment(config, task) for task in run.tasks],
                run.steps // len(run.tasks),
                n_eval_episodes=run.eval_episodes,
                deterministic=not explores_in_evaluation(model),
                horizon=run.eval_horizon,
                reset_optimizer=run.reset_optimizer,
            )
        elif run.eval_every != 0:
            self._evaluations = EvalCallback(
                n_eval_episodes=run.eval_episodes,
                best_model_save_path=None if self._best else folder.best,
                deterministic=not explores_in_evaluation(model),
                verbose=0,
                every=run.eval_every or tenth,
                best_by=run.best_by,
                horizon=run.eval_horizon,
                at_end=True,
                video_folder=folder.videos if run.eval_video else None,
            )

    def start(self) -> Evaluation | TaskSequence | None:
        """Train from the first step. Returns the last evaluation."""
        run = self._config.run
        _clear_logs(self._folder)
        logging: dict[str, Any] = {"log_interval": run.log_interval}
        if run.log_interval is None:
            logging = {"log_every": math.ceil(run.steps / _MOST_LOG_ROWS) or 1}
        with self._finishing():
            self._model.learn(run.steps, **logging, **self._callbacks_and_sinks())
        return self._last_evaluation()

    def resume(self) -> Evaluation | TaskSequence | None:
        """Train on from a loaded checkpoint. Returns the last evaluation, if there was one."""
        steps, model = self._config.run.steps, self._model
        extended = steps if steps > model.total_timesteps else None
        with self._finishing():
            model.resume(total_timesteps=extended, **self._callbacks_and_sinks())
        return self._last_evaluation()

    def _last_evaluation(self) -> Evaluation | TaskSequence | None:
        if self._evaluations is not None:
            return self._evaluations.last_evaluation
        return self._sequence if self._tasks_written > 0 else None

    def _callbacks_and_sinks(self) -> dict[str, Any]:
        folder = self._folder
        evaluators = [
            self._best,
            self._evaluations,
            self._sequence,
            _AfterEachChunk(self._write_tasks),
        ]
        saving = [self._checkpoints, _AfterEachChunk(self._halt_if_asked)]
        tables = CSV(folder.progress).unshared(), EpisodeCSV(folder.episodes).unshared()
        sinks = [*tables, TensorBoard(folder.path)]
        return {
            "callback": [*evaluators, *self._own_callbacks, *saving],
            "sinks": sinks if self._display is None else [*sinks, self._display],
            "progress_bar": self._display is None,
        }

    def _write_tasks(self) -> None:
        sequence, path = self._sequence, self._folder.task_scores
        if sequence is not None and len(sequence.scores) > self._tasks_written:
            self._tasks_written = len(sequence.scores)
            refresh(path, sequence.to_csv())
            if self._tasks_written == len(sequence.names):
                sequence.plot(path.with_suffix(".png"))

    def _halt_if_asked(self) -> None:
        if self._should_halt() and not self._model.is_finished:
            self._checkpoints.on_interrupt()
            raise Halted

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        folder, model, keep = self._folder, self._model, self._config.run.keep_checkpoints
        with contextlib.closing(model), preparing_to_draw():
            yield
            if model.has_replay and not folder.checkpoint_at(model.num_timesteps).exists():
                self._checkpoints.on_interrupt()  # model.zip has no replay to extend the run from
        saved = saved_checkpoints(folder.checkpoints, CHECKPOINT_PREFIX)  # a kill leaves strays
        steps = [step for step in saved if step <= model.num_timesteps]
        prune_checkpoints(folder.checkpoints, CHECKPOINT_PREFIX, steps, keep)
        plot_curve(folder, f"{name_of(model)} on {self._config.env}")
        model.save(folder.model)  # last, since it marks the run as finished


class _AfterEachChunk(PeriodicCallback):
    """Calls a function between chunks, once the log is written."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def due_in(self) -> int:
        return NEVER

    def on_settled(self) -> None:
        self._function()


def _clear_logs(folder: RunFolder) -> None:
    """A start that was killed before its checkpoint logged no step. Other logs are packed away."""
    tables = list(filter(Path.exists, (folder.progress, folder.episodes)))
    logs = [*tables, *folder.path.glob(f"{EVENTS}*")]
    if any(row.get(STEP_KEY) != "0" for table in tables for row in read_rows(table)):
        places = (folder.path / f"earlier-logs-{number}.zip" for number in itertools.count(1))
        with (
            replacing(next(place for place in places if not place.exists())) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for log in logs:
                archive.write(log, log.name)
    for log in logs:
        remove(log)
