"""Tasks in turn, and the score on each after each."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.opening import EnvSpec, can_copy, open_envs
from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked
from rollwright.evaluation.evaluate import evaluate_in
from rollwright.evaluation.playing import borrowed_envs, share_statistics
from rollwright.logging.tables import as_csv
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.plots import plot_matrix
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import manifests
from rollwright.storage.atomic import PathLike, write_file
from rollwright.training.callbacks import NEVER, PeriodicCallback


class TaskSequence(PeriodicCallback):
    """Train on each task for `every` steps, and evaluate on all of them after each.

    Call `learn(sequence.total_steps, sequence)`; schedules span the whole sequence.

    Args:
        tasks: A list of what `set_env` takes, or of dictionaries of `env_kwargs` for the agent's
            own id or factory. A dictionary of such tasks names them.
        every: Total steps on each task.
        n_eval_episodes: Episodes of each task in each evaluation.
        deterministic: Evaluate with the likeliest actions.
        horizon: Cut evaluation episodes after this many steps.
        reset_optimizer: Start the optimiser anew with each task.
    """

    @spell_checked
    def __init__(
        self,
        tasks: Sequence[Any] | Mapping[str, Any],
        every: int,
        *,
        n_eval_episodes: int = 20,
        deterministic: bool = True,
        horizon: int | None = None,
        reset_optimizer: bool = False,
    ) -> None:
        super().__init__()
        self._every: int = checked("every", every, checks.count())
        if isinstance(tasks, str) or not isinstance(tasks, Sequence | Mapping) or not tasks:
            raise SettingError(f"tasks must be a list of environments, got {tasks!r:.60}.")
        self._tasks = list(tasks.values() if isinstance(tasks, Mapping) else tasks)
        if len({isinstance(task, Mapping) for task in self._tasks}) > 1:
            raise SettingError("tasks must be all environments, or all dictionaries of env_kwargs.")
        self.names = [*map(str, tasks)] if isinstance(tasks, Mapping) else [*map(_name, tasks)]
        """What the tasks are called, in order."""
        if len(set(self.names)) < len(self.names):
            self.names = [f"{number}: {name}" for number, name in enumerate(self.names, 1)]
        self._n_eval_episodes: int = checked("n_eval_episodes", n_eval_episodes, checks.count())
        self._deterministic, self._horizon = deterministic, horizon
        self._reset_optimizer = reset_optimizer
        self._rows: list[list[float]] = []
        self._usual: dict[str, Any] = {}
        self._made: EnvBatch | None = None
        self._opened = contextlib.ExitStack()

    @property
    def total_steps(self) -> int:
        """What to pass to `learn`."""
        return self._every * len(self._tasks)

    @property
    def scores(self) -> Array:
        """`scores[i, j]` is the mean return on task j after task i."""
        return np.reshape(self._rows[1:], (-1, len(self._tasks)))

    @property
    def initial_scores(self) -> Array:
        """The mean return on each task before any training."""
        return np.ravel(self._rows[:1])

    @property
    def forgetting(self) -> Array:
        """For each task so far, how far its score has fallen since its training ended."""
        scores = self.scores
        return scores.diagonal() - scores[-1:, : len(scores)].ravel()

    def plot(self, path: PathLike) -> None:
        """Draw the matrix of scores into a picture."""
        if not self._rows:
            raise SettingError("There are no scores yet. Pass the sequence to learn() first.")
        plot_matrix(path, np.array(self._rows), self.names)

    def save_csv(self, path: PathLike) -> None:
        """Write the matrix of scores, with a row for each task that was trained on."""
        write_file(Path(path), self.to_csv())

    def to_csv(self) -> bytes:
        """What `save_csv` writes."""
        rows = zip(["nothing", *self.names], self._rows, strict=False)
        lines: list[Any] = [["after", *self.names], *([name, *row] for name, row in rows)]
        return as_csv(lines)

    def __str__(self) -> str:
        last = zip(self.names, np.ravel(self._rows[-1:]), strict=False)
        return "; ".join(f"{name}: {score:.4g}" for name, score in last) or "no scores yet"

    @property
    def _seed(self) -> int:
        """The same for every evaluation, so that forgetting is measured on paired starts."""
        return derived_seed(self.model.base_seed, Stream.EVALUATE)

    def _open_tasks(self) -> None:
        self._opened.close()
        own = self.model.training_envs.spec
        self._specs = [
            task if isinstance(task, EnvSpec) else EnvSpec(task, {}) for task in self._tasks
        ]
        if isinstance(self._tasks[0], Mapping):
            if own is None:
                raise SettingError(
                    "Tasks can be env_kwargs only if the agent has an id or a factory."
                )
            varied = {name for task in self._tasks for name in task}
            if not self._rows:  # later, the agent's own have those of some task among them
                self._usual = {k: v for k, v in own.env_kwargs.items() if k in varied}
            base = {k: v for k, v in own.env_kwargs.items() if k not in varied} | self._usual
            self._specs = [EnvSpec(own.env, {**base, **task}) for task in self._tasks]
        self._eval_envs = [self._open(spec) for spec in self._specs]

    def _open(self, task: EnvSpec) -> EnvBatch:
        if can_copy(task.env):
            return self._opened.enter_context(
                borrowed_envs(
                    self.model,
                    task.env,
                    self._n_eval_episodes,
                    seed=self._seed,
                    env_kwargs=task.env_kwargs,
                )
            )
        envs = open_envs(task.env)
        self.model.spaces.require(envs.spaces)
        return envs

    def _on_training_start(self) -> None:
        if self.model.num_timesteps == 0:
            self._rows = []
        elif not self._rows:
            raise SettingError("A TaskSequence starts at step 0. Leave reset_num_timesteps on.")
        self._open_tasks()
        if not self._rows:
            self._evaluate()
        envs, task = self.model.training_envs, self._current()
        if not (envs.spec == task or envs.given is task.env):
            self._swap(reset_optimizer=False)

    def due_in(self) -> int:
        if len(self._rows) > len(self._tasks):
            return NEVER
        ahead = len(self._rows) * self._every - self.model.num_timesteps
        return max(-(-ahead // self.model.n_envs), 0)

    def _on_step(self) -> bool:
        if not self.due_in():
            self._evaluate()
            if len(self._rows) <= len(self._tasks):
                self._swap(self._reset_optimizer)
        return True

    def _on_training_end(self) -> None:
        self._opened.close()

    def _current(self) -> EnvSpec:
        return self._specs[min(len(self._rows), len(self._tasks)) - 1]

    def _swap(self, reset_optimizer: bool) -> None:
        left, task = self.model.training_envs, self._current()
        backend = self.model.get_settings().backend if can_copy(task.env) else "auto"
        self.model.set_env(
            task.env, backend=backend, env_kwargs=task.env_kwargs, reset_optimizer=reset_optimizer
        )
        if self._made is not None and left is self._made:
            left.close()
        self._made = self.model.training_envs if can_copy(task.env) else None

    def _evaluate(self) -> None:
        for envs in self._eval_envs:
            share_statistics(self.model, envs)
        if not can_copy(self._current().env):  # that very object may be played in
            self.model.training_envs.driven_by = None
        row = [
            evaluate_in(
                self.model,
                envs,
                self._n_eval_episodes,
                deterministic=self._deterministic,
                seed=self._seed,
                horizon=self._horizon,
            ).mean
            for envs in self._eval_envs
        ]
        self._rows.append(row)
        self.logger.record_row({f"eval/task_{n}": score for n, score in enumerate(row, 1)})

    def state(self) -> dict[str, Any]:
        return {**super().state(), "rows": self._rows, "usual": self._usual}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        rows = manifests.typed(state["rows"], list[list[float]], "scores")
        if others := {len(row) for row in rows} - {len(self._tasks)}:
            raise SettingError(f"The saved sequence has {others.pop()} tasks.")
        manifests.count(len(rows), "number of scores", most=len(self._tasks) + 1)
        self._rows, self._usual = list(rows), dict(state["usual"])


def _name(task: Any) -> str:
    if isinstance(task, EnvSpec):
        task = task.env_kwargs or task.env
    if isinstance(task, Mapping):
        return ", ".join(f"{name}={value}" for name, value in task.items()) or "default"
    return task if isinstance(task, str) else getattr(task, "__name__", type(task).__name__)
