"""Evaluation as training goes, and the best model."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import SettingError, StorageError, import_extra, spell_checked
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import checkpoint, manifests
from rollwright.storage.atomic import PathLike, replacing
from rollwright.training.callbacks.base import stops
from rollwright.training.callbacks.periodic import PeriodicCallback
from rollwright.training.evaluation import Evaluation, evaluate_in
from rollwright.training.playing import borrowed_envs
from rollwright.training.video import record

_SCORES = ("best_mean_reward", "last_mean_reward", "best_score")
_HISTORY = {"timesteps": list[int], "results": list[list[float]], "ep_lengths": list[list[int]]}


class EvalCallback(PeriodicCallback):
    """Evaluate at intervals, in separate environments, from the same starts every time.

    Args:
        eval_env: Anything that `rw.evaluate` takes. Default: new copies of the training one.
        callback_on_new_best: Called after an evaluation with the best score so far.
        callback_after_eval: Called after every evaluation. Either child may stop training.
        n_eval_episodes: Episodes in each evaluation.
        eval_freq: The interval in calls, as in SB3: steps of each environment. Default: 10,000.
        log_path: A folder for SB3's `evaluations.npz`.
        best_model_save_path: Where the best model goes: a `.zip`, or a folder for
            `best_model.zip`.
        deterministic: Take the likeliest actions.
        render: Call the environments' `render` at each step.
        verbose: From 1, print each result.
        every: The interval in total steps, in place of `eval_freq`.
        best_by: The info number whose mean is the score. Default: the return.
        horizon: Cut episodes after this many steps.
        at_end: Also evaluate the final model.
        video_folder: Film one episode of each evaluation into this folder, as `{steps}.mp4`.
    """

    @spell_checked
    def __init__(
        self,
        eval_env: Any = None,
        callback_on_new_best: Any = None,
        callback_after_eval: Any = None,
        n_eval_episodes: int = 5,
        eval_freq: int | None = None,
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        *,
        every: int | None = None,
        best_by: str | None = None,
        horizon: int | None = None,
        at_end: bool = False,
        video_folder: PathLike | None = None,
    ) -> None:
        if every is None and eval_freq is None:
            eval_freq = 10_000
        super().__init__(every, ("eval_freq", eval_freq), verbose)
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.callback_on_new_best, self.callback = callback_on_new_best, callback_after_eval
        self.n_eval_episodes: int = checked("n_eval_episodes", n_eval_episodes, checks.count())
        self.deterministic, self.render = deterministic, render
        self._log_path = None if log_path is None else Path(log_path) / "evaluations.npz"
        self._best_path = None if best_model_save_path is None else Path(best_model_save_path)
        if self._best_path is not None and self._best_path.suffix != ".zip":
            self._best_path /= "best_model.zip"
        self._best_by: str | None = checked("best_by", best_by, checks.optional(checks.text))
        self._horizon: int | None = checked("horizon", horizon, checks.optional(checks.count()))
        self._at_end = at_end
        self._video_folder = None if video_folder is None else Path(video_folder)
        if video_folder is not None:
            import_extra("imageio_ffmpeg", "Recording", "video")
        self.last_evaluation: Evaluation | None = None
        """The latest result in this process."""
        self.last_mean_reward = -math.inf
        """The mean return of the latest evaluation."""
        self.best_mean_reward = -math.inf
        """The highest mean return so far."""
        self.best_score = -math.inf
        """The highest score so far: the same, unless there is a `best_by`."""
        self._saved_score, self._unsaved_at = -math.inf, None
        self._history: dict[str, list[Any]] = {name: [] for name in _HISTORY}
        self._opened = contextlib.ExitStack()

    def _init_callback(self) -> None:
        self._opened.close()
        self._envs = self._opened.enter_context(
            borrowed_envs(self.model, self.eval_env, self.n_eval_episodes)
        )
        for child in self._children():
            if not hasattr(child, "on_step"):
                raise SettingError(f"An EvalCallback's child must be a callback, got {child!r}.")
            child.parent = self
            child.init_callback(self.model)

    def _children(self) -> list[Any]:
        return [child for child in (self.callback_on_new_best, self.callback) if child is not None]

    def _on_training_start(self) -> None:
        for child in self._children():
            child.on_training_start(self.locals, self.globals)

    def _on_step(self) -> bool:
        is_due = self._is_due or (self._at_end and self.model._engine.finished)
        return self._evaluate() if is_due else True

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        return self._evaluate() if phase_ended or self._has_passed_since(before) else True

    def on_settled(self) -> None:
        if self._unsaved_at == self.model.num_timesteps:  # the disk was full, and this is a resume
            self._save_best()

    def _on_training_end(self) -> None:
        self._opened.close()

    def _evaluate(self) -> bool:
        """Evaluate now, and say whether training should go on."""
        wanted = [*self.model.log_info, *([self._best_by] if self._best_by else [])]
        seed = derived_seed(self.model._engine.seed, Stream.EVALUATE)
        result = evaluate_in(
            self.model,
            self._envs,
            self.n_eval_episodes,
            deterministic=self.deterministic,
            seed=seed,
            log_info=tuple(dict.fromkeys(wanted)),
            horizon=self._horizon,
            render=self.render,
        )
        self._log(result)
        score = result.mean if self._best_by is None else float(result.info[self._best_by].mean())
        children = [self.callback]
        if score > self.best_score:
            self.best_score = score
            children.insert(0, self.callback_on_new_best)
            if score > self._saved_score:
                self._save_best()
        if self._log_path is not None:
            with replacing(self._log_path) as file:
                np.savez(file, **self._history)  # type: ignore[arg-type]
        if self._video_folder is not None:
            path = self._video_folder / f"{self.num_timesteps}.mp4"
            record(self.model, path, seed=seed, deterministic=self.deterministic, env=self.eval_env)
        answers = [child.on_step() for child in children if child is not None]
        return not any(map(stops, answers))

    def _save_best(self) -> None:
        if self._best_path is not None:
            self._unsaved_at = self.model.num_timesteps
            self.model.save(self._best_path)
            self._saved_score, self._unsaved_at = self.best_score, None

    def _log(self, result: Evaluation) -> None:
        self.last_evaluation, self.last_mean_reward = result, result.mean
        self.best_mean_reward = max(self.best_mean_reward, result.mean)
        row = {
            "eval/mean_reward": result.mean,
            "eval/mean_ep_length": float(result.lengths.mean()),
            **{f"eval/mean_{name}": float(values.mean()) for name, values in result.info.items()},
        }
        if result.success_rate is not None:
            row["eval/success_rate"] = row.pop("eval/mean_is_success")
        self.logger.record_row(row)
        if self.verbose:
            print(f"Evaluation at step {self.num_timesteps:,}: {result}")
        if self._log_path is not None:
            self._history["timesteps"].append(self.num_timesteps)
            self._history["results"].append(result.returns.tolist())
            self._history["ep_lengths"].append(result.lengths.tolist())

    def state(self) -> dict[str, Any]:
        children: list[Any] = [getattr(child, "state", dict)() for child in self._children()]
        own = {"history": self._history, "best_by": self._best_by, "children": children}
        return {**super().state(), **{name: getattr(self, name) for name in _SCORES}, **own}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in _SCORES:
            setattr(self, name, manifests.typed(state[name], float, name))
        self._history = {
            name: manifests.typed(state["history"][name], kind, name)
            for name, kind in _HISTORY.items()
        }
        if state["best_by"] != self._best_by:
            self.best_score = -math.inf
        for child, saved in zip(self._children(), state["children"], strict=False):
            if hasattr(child, "restore"):
                child.restore(saved)
        self._saved_score = self._score_on_disk()

    def _score_on_disk(self) -> float:
        """A run that was killed may have saved a better model after its last checkpoint."""
        if self._best_path is not None:
            with contextlib.suppress(StorageError), checkpoint.interpreting(self._best_path):
                for state in checkpoint.read(self._best_path).manifest["companions"].values():
                    if isinstance(state, dict) and state.get("best_by", "") == self._best_by:
                        return float(state["best_score"])
        return -math.inf
