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
from rollwright.storage import checkpoint
from rollwright.storage.atomic import PathLike, replacing
from rollwright.training.callbacks.base import PeriodicCallback, stops
from rollwright.training.evaluation import Evaluation, evaluate_in
from rollwright.training.playing import borrowed_envs
from rollwright.training.video import record

_SAVED = ("best_mean_reward", "last_mean_reward", "best_score", "history")


class EvalCallback(PeriodicCallback):
    """Evaluate at intervals, in separate environments, from the same starts every time.

    `eval_env` defaults to new copies of the training environment. The best model is the one with
    the highest mean return, or the highest mean of the info number `best_by`. It is saved to
    `best_model_save_path`: a `.zip`, or a folder for `best_model.zip`. `at_end` also evaluates
    the final model. With a `video_folder`, each evaluation also films one episode, as
    `{steps}.mp4`.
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
        self.log_path = None if log_path is None else Path(log_path) / "evaluations.npz"
        self.best_path = None if best_model_save_path is None else Path(best_model_save_path)
        if self.best_path is not None and self.best_path.suffix != ".zip":
            self.best_path /= "best_model.zip"
        self.deterministic, self.render = deterministic, render
        self.best_by, self.horizon, self.at_end = best_by, horizon, at_end
        self.video_folder = None if video_folder is None else Path(video_folder)
        if video_folder is not None:
            import_extra("imageio_ffmpeg", "Recording", "video")
        self.last_evaluation: Evaluation | None = None
        self.best_mean_reward = self.last_mean_reward = self.best_score = -math.inf
        self.history: dict[str, list[Any]] = {"timesteps": [], "results": [], "ep_lengths": []}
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
        is_due = self.is_due or (self.at_end and self.model.engine.finished)
        return self.evaluate() if is_due else True

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        return self.evaluate() if phase_ended or self.passed_since(before) else True

    def _on_training_end(self) -> None:
        self._opened.close()

    def evaluate(self) -> bool:
        """Evaluate now, and say whether training should go on."""
        wanted = [*self.model.log_info, *([self.best_by] if self.best_by else [])]
        seed = derived_seed(self.model.engine.seed, Stream.EVALUATE)
        result = evaluate_in(
            self.model,
            self._envs,
            self.n_eval_episodes,
            deterministic=self.deterministic,
            seed=seed,
            log_info=tuple(dict.fromkeys(wanted)),
            horizon=self.horizon,
            render=self.render,
        )
        self._log(result)
        if self.video_folder is not None:
            path = self.video_folder / f"{self.num_timesteps}.mp4"
            record(self.model, path, seed=seed, deterministic=self.deterministic, env=self.eval_env)
        self.last_evaluation, self.last_mean_reward = result, result.mean
        self.best_mean_reward = max(self.best_mean_reward, result.mean)
        score = result.mean if self.best_by is None else float(result.info[self.best_by].mean())
        children = [self.callback]
        if score > self.best_score:
            self.best_score = score
            children.insert(0, self.callback_on_new_best)
            if self.best_path is not None:
                self.model.save(self.best_path)
        answers = [child.on_step() for child in children if child is not None]
        return not any(map(stops, answers))

    def _log(self, result: Evaluation) -> None:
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
        if self.log_path is not None:
            latest = (self.num_timesteps, result.returns.tolist(), result.lengths.tolist())
            for name, value in zip(("timesteps", "results", "ep_lengths"), latest, strict=True):
                self.history[name].append(value)
            with replacing(self.log_path) as file:
                np.savez(file, **self.history)  # type: ignore[arg-type]

    def state(self) -> dict[str, Any]:
        children: list[Any] = [getattr(child, "state", dict)() for child in self._children()]
        own = {name: getattr(self, name) for name in _SAVED}
        return {**super().state(), **own, "best_by": self.best_by, "children": children}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in _SAVED:
            setattr(self, name, state[name])
        if state["best_by"] != self.best_by:
            self.best_score = -math.inf
        for child, saved in zip(self._children(), state["children"], strict=False):
            if hasattr(child, "restore"):
                child.restore(saved)
        self.best_score = max(self.best_score, self._score_on_disk())

    def _score_on_disk(self) -> float:
        """A run that was killed may have saved a better model after its last checkpoint."""
        if self.best_path is not None:
            with contextlib.suppress(StorageError, KeyError):
                for state in checkpoint.read(self.best_path).manifest["companions"].values():
                    if isinstance(state, dict) and state.get("best_by", "") == self.best_by:
                        return float(state["best_score"])
        return -math.inf
