"""Training in a run folder: from the start, or from its newest checkpoint."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollwright.agents.agent import Agent
from rollwright.envs.host.base import Recipe
from rollwright.errors import StorageError
from rollwright.experiments import curve
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import CHECKPOINT_PREFIX, RunFolder
from rollwright.regimes.catalog import MODELS, load
from rollwright.regimes.self_play import SaveChampion, SelfPlay
from rollwright.storage import checkpoint
from rollwright.training.callbacks.checkpoints import CheckpointCallback, saved_checkpoints
from rollwright.training.callbacks.evaluating import EvalCallback
from rollwright.training.callbacks.sequence import TaskSequence
from rollwright.training.evaluation import Evaluation
from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tables import CSV, EpisodeCSV
from rollwright.training.logs.tensorboard import TensorBoard

_MOST_LOG_ROWS = 1000


def build(config: Config) -> Agent:
    """A new agent. Do this before making a folder, so that a mistake leaves none behind."""
    settings = dict(config.settings)
    return MODELS[config.algorithm](settings.pop("policy"), config.env, **settings)


def explores_in_evaluation(model: Agent) -> bool:
    """Whether the agent's settings ask for it to be scored with a little randomness."""
    return bool(getattr(model, "evaluation_eps", None))


def open_model(path: Path, *, best: bool = False) -> Agent:
    """The agent in a checkpoint; or a run folder's best, final or else newest one."""
    if not path.is_dir():
        if not isinstance(model := load(path, with_replay=False), Agent):
            raise StorageError(f"{path} is from rw.skills, and opens only in Python, with rw.load.")
        return model
    folder = RunFolder.existing(path)
    config = Config.load(folder.config)
    if best or folder.model.exists():
        return _load(folder.best if best else folder.model, config)
    model = newest_checkpoint(folder, config, with_replay=False)
    if model is None:
        raise StorageError(f"{path} holds no model yet.")
    return model


def _load(path: Path, config: Config, *, with_replay: bool = True) -> Agent:
    """In the task that it had come to. Only the config's ids may import modules."""
    env = config.env
    if config.run.tasks:
        with checkpoint.opened(path) as saved, checkpoint.interpreting(path):
            reached = saved.manifest["env"]["id"]
        env = reached if reached in config.run.tasks else env
    return load(path, env, with_replay=with_replay, n_devices=config.settings["n_devices"])


def newest_checkpoint(
    folder: RunFolder, config: Config, *, with_replay: bool = True
) -> Agent | None:
    """The agent in the newest checkpoint that opens, with a warning for each that does not."""
    damage: list[StorageError] = []
    for path in reversed(saved_checkpoints(folder.checkpoints, CHECKPOINT_PREFIX).values()):
        try:
            model = _load(path, config, with_replay=with_replay)
        except StorageError as error:
            damage.append(error)
            continue
        for earlier in damage:
            warnings.warn(f"{earlier} Using {path.name} instead.", stacklevel=2)
        return model
    if damage:
        raise damage[0]
    return None


def _recipe(task: Any, config: Config) -> Recipe:
    if isinstance(task, str):
        return Recipe(task, {})
    return Recipe(config.env, {**config.settings["env_kwargs"], **task})


class Training:
    """One agent with the callbacks and sinks that fill its folder.

    A `display` takes the place of the progress bar.
    """

    def __init__(
        self, folder: RunFolder, config: Config, model: Agent, display: Sink | None = None
    ) -> None:
        self._folder, self._config, self._model, self._display = folder, config, model, display
        pretraining = sum(phase.steps for phase in getattr(model.engine.learner, "phases", ()))
        run, tenth = config.run, math.ceil(max(config.run.steps, pretraining, 1) / 10)
        self.checkpoints = CheckpointCallback(
            save_path=folder.checkpoints,
            name_prefix=CHECKPOINT_PREFIX,
            every=run.checkpoint_every or tenth,
            keep=run.keep_checkpoints,
            at_start=True,
        )
        has_champions = isinstance(model, SelfPlay) and model.match_every and not run.best_by
        self._champions = SaveChampion(folder.best) if has_champions else None
        self._evaluations = self._sequence = None
        if run.tasks:
            self._sequence = TaskSequence(
                [_recipe(task, config) for task in run.tasks],
                run.steps // len(run.tasks),
                n_eval_episodes=run.eval_episodes,
                deterministic=not explores_in_evaluation(model),
                horizon=run.eval_horizon,
                reset_optimizer=run.reset_optimizer,
            )
        elif run.eval_every != 0:
            self._evaluations = EvalCallback(
                n_eval_episodes=run.eval_episodes,
                best_model_save_path=None if has_champions else folder.best,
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
        run, model = self._config.run, self._model
        logging: dict[str, Any] = {"log_interval": run.log_interval}
        if run.log_interval is None:
            logging = {"log_every": math.ceil(run.steps / _MOST_LOG_ROWS) or 1}
        with self._finishing():
            model.learn(run.steps, **logging, **self._companions())
        return self._last_evaluation()

    def resume(self) -> Evaluation | TaskSequence | None:
        """Train on from a loaded checkpoint. Returns the last evaluation."""
        with self._finishing():
            self._model.resume(**self._companions())
        return self._last_evaluation()

    def _last_evaluation(self) -> Evaluation | TaskSequence | None:
        return self._sequence if self._evaluations is None else self._evaluations.last_evaluation

    def _companions(self) -> dict[str, Any]:
        folder = self._folder
        sinks = [CSV(folder.progress), EpisodeCSV(folder.episodes), TensorBoard(folder.path)]
        return {
            "callback": [self._champions, self._evaluations, self._sequence, self.checkpoints],
            "sinks": sinks if self._display is None else [*sinks, self._display],
            "progress_bar": self._display is None,
        }

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        curve.prepare()
        with contextlib.closing(self._model):
            yield
        curve.plot_curve(self._folder, f"{type(self._model).__name__} on {self._config.env}")
        if self._sequence is not None:
            self._sequence.save_csv(self._folder.task_scores)
            self._sequence.plot(self._folder.task_scores.with_suffix(".png"))
        self._model.save(self._folder.model)  # last, since it marks the run as finished
