"""Evaluation as training goes, and the best model."""

import contextlib
import io
import math
import numbers
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.callbacks.events import EventCallback, as_child
from rollwright.envs import assignments
from rollwright.envs.values import Array
from rollwright.errors import SettingError, StorageError, import_extra, spell_checked
from rollwright.evaluation.evaluate import Evaluation, evaluate_in
from rollwright.evaluation.playing import borrowed_envs, has_own_seed, is_own, share_statistics
from rollwright.evaluation.video import LONGEST_FILM, record
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import checkpoint, manifests
from rollwright.storage.atomic import PathLike, refresh, writing
from rollwright.storage.manifests import Count
from rollwright.training.callbacks import PeriodicCallback, require_one_period, stops
from rollwright.training.rollout import CLIPPED, SUCCESS

_SCORES = ("best_mean_reward", "last_mean_reward", "best_score")
_HISTORY = {
    "timesteps": ("evaluations_timesteps", list[Count]),
    "results": ("evaluations_results", list[list[float]]),
    "ep_lengths": ("evaluations_length", list[list[Count]]),
    "successes": ("evaluations_successes", list[list[float | bool]]),
}


class EvalCallback(EventCallback, PeriodicCallback):
    """Evaluate at intervals, on new episodes each time.

    They follow from the seed of `eval_env`, if it has been given one, or else from the agent's.

    Args:
        eval_env: Anything that `rw.evaluate` takes. Default: new copies of the training one,
            which follow its changes.
        callback_on_new_best: Called after an evaluation with the best score so far.
        callback_after_eval: Called after every evaluation. Either child may be a list, and may
            stop training.
        n_eval_episodes: Episodes in each evaluation.
        eval_freq: The interval in calls, as in SB3: steps of each environment. Default: 10,000.
            With 0 or less, it never comes.
        log_path: A folder for SB3's `evaluations.npz`.
        best_model_save_path: Where the best model goes: a `.zip`, or a folder for
            `best_model.zip`.
        deterministic: Take the likeliest actions.
        render: Call the environments' `render` at each step.
        verbose: From 1, print each result.
        warn: SB3's warning that there is no `Monitor` never applies, since none is needed.
        every: The interval in total steps, in place of `eval_freq`.
        best_by: The info number whose mean is the score. Default: the return.
        horizon: Cut episodes after this many steps. Default: as in `rw.evaluate`.
        at_end: Also evaluate the final model.
        video_folder: Record one episode of each evaluation into this folder, as `{steps}.mp4`.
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
        warn: bool = True,
        *,
        every: int | None = None,
        best_by: str | None = None,
        horizon: int | None = None,
        at_end: bool = False,
        video_folder: PathLike | None = None,
    ) -> None:
        if every is None and eval_freq is None:
            eval_freq = 10_000
        require_one_period(every, "eval_freq", None if eval_freq is None else 1)
        PeriodicCallback.__init__(self, every, verbose, every_calls=None if every else 1)
        if eval_freq is not None:
            self.eval_freq = eval_freq
        self.eval_env, self.warn = eval_env, warn
        self.callback_on_new_best = as_child(callback_on_new_best, self)
        self.callback = as_child(callback_after_eval, self)
        self.n_eval_episodes: int = checked("n_eval_episodes", n_eval_episodes, checks.count())
        self.deterministic, self.render = deterministic, render
        self.log_path = None if log_path is None else str(Path(log_path, "evaluations"))
        self.best_model_save_path = best_model_save_path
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
        self.evaluations_timesteps: list[int] = []
        """With a `log_path`, the total steps at each evaluation."""
        self.evaluations_results: list[list[float]] = []
        """Likewise, its episodes' returns."""
        self.evaluations_length: list[list[int]] = []
        """Likewise, their lengths."""
        self.evaluations_successes: list[list[float]] = []
        """Likewise, their `is_success`."""
        self._is_success_buffer: list[float] = []
        self._opened = contextlib.ExitStack()

    @property
    def eval_freq(self) -> int | None:
        """None if `every` was given. It may be assigned."""
        return self._period if self._counts_calls else None

    @eval_freq.setter
    def eval_freq(self, calls: int) -> None:
        is_off = calls == math.inf or (isinstance(calls, numbers.Real) and calls <= 0)
        self._period = 0 if is_off else checked("eval_freq", calls, checks.count())
        self._counts_calls = True

    @property
    def _best_path(self) -> Path | None:
        if self.best_model_save_path is None:
            return None
        path = Path(self.best_model_save_path)
        return path if path.suffix == ".zip" else path / "best_model.zip"

    @property
    def _history(self) -> dict[str, list[Any]]:
        return {name: getattr(self, attribute) for name, (attribute, _) in _HISTORY.items()}

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """For a subclass that calls `evaluate_policy` by itself, as SB3's does."""
        if locals_["done"] and locals_["info"].get(SUCCESS) is not None:
            self._is_success_buffer.append(locals_["info"][SUCCESS])

    def init_callback(self, model: Any) -> None:
        self.model, self._is_owed = model, False
        self._evaluated_at: int | None = None
        self._open_envs()
        for path in (self.log_path, self._best_path):  # subclasses write there too
            if path is not None:
                with writing(path):
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
        super().init_callback(model)

    def _open_envs(self) -> None:
        self._opened.close()
        self._opened_env = self.eval_env
        self._envs = self._opened.enter_context(
            borrowed_envs(self.model, self.eval_env, self.n_eval_episodes, seed=self._seed(0))
        )
        self._leader = self.model.training_envs if is_own(self.model, self.eval_env) else None
        self._reseeds = not has_own_seed(self._envs)

    def _follow_training(self) -> None:
        """Copies of the agent's own environments change as those do."""
        has_moved = self.eval_env is None and self._leader is not self.model.training_envs
        if has_moved or self.eval_env is not self._opened_env:
            self._open_envs()
        elif self._leader is not None and self._leader is not self._envs:
            assignments.follow(self._envs, self._leader)
        share_statistics(self.model, self._envs)

    def _seed(self, step: int) -> int:
        return derived_seed(self.model.base_seed, Stream.EVALUATE, step)

    def _children(self) -> list[Any]:
        return [child for child in (self.callback_on_new_best, self.callback) if child is not None]

    def due_in(self) -> int:
        return 0 if self._is_owed else super().due_in()

    def _on_step(self) -> bool:
        is_due = self.is_due or self._is_owed or (self._at_end and self.model.is_finished)
        return not (is_due and stops(self._on_period()))

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        is_due = (
            phase_ended or self._is_owed or self.has_passed(before, self.model.pretraining_steps)
        )
        return not (is_due and stops(self._on_period()))

    def on_settled(self) -> None:
        if self._unsaved_at == self.model.num_timesteps:  # the disk was full, and this is a resume
            self._save_best()

    def _on_training_end(self) -> None:
        with self._opened:
            # A child, or a user's subclass, has had no call since the last update.
            is_last = self._at_end and self.model.is_finished
            if is_last and self._evaluated_at != self.model.num_timesteps:
                self.num_timesteps = self.model.num_timesteps
                self._on_period()
            super()._on_training_end()

    def _on_period(self) -> bool:
        """Evaluate now, and say whether training should go on."""
        self._is_owed = True  # a signal may cut this short
        self._follow_training()
        if self._best_by is None and self.best_mean_reward != self.best_score:  # it was assigned
            self.best_score = self._saved_score = self.best_mean_reward
        wanted = [*self.model.log_info, *([self._best_by] if self._best_by else [])]
        seed = self._seed(self.num_timesteps + self.model.pretraining_steps)
        result = evaluate_in(
            self.model,
            self._envs,
            self.n_eval_episodes,
            deterministic=self.deterministic,
            seed=seed,
            reseed=self._reseeds,
            log_info=tuple(dict.fromkeys(wanted)),
            horizon=self._horizon,
            render=self.render,
        )
        if self._video_folder is not None:
            self._record_video(self._video_folder / f"{self.num_timesteps}.mp4", seed)
        self._is_owed, self._evaluated_at = False, self.num_timesteps
        self._log(result)
        score = result.mean if self._best_by is None else float(result.info[self._best_by].mean())
        if is_best := score > self.best_score:
            self.best_score = score
            if score > self._saved_score:
                self._save_best()
        self._write_history()
        child = self.callback_on_new_best if is_best else None
        answers = [child is None or child.on_step(), self._on_event()]
        return not any(map(stops, answers))

    def _record_video(self, path: Path, seed: int) -> None:
        steps = min(self._horizon or LONGEST_FILM, LONGEST_FILM)
        options = {"deterministic": self.deterministic, "env": self.eval_env, "max_steps": steps}
        record(self.model, path, seed=seed, **options)

    def _write_history(self) -> None:
        if self.log_path is not None:
            tables = {name: rows for name, rows in self._history.items() if name != "timesteps"}
            arrays: dict[str, Any] = {
                name: _table(rows) for name, rows in tables.items() if any(rows)
            }
            np.savez(file := io.BytesIO(), timesteps=self._history["timesteps"], **arrays)
            refresh(Path(f"{str(self.log_path).removesuffix('.npz')}.npz"), file.getvalue())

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
        if row.pop(f"eval/mean_{CLIPPED}", None) is not None:
            row["eval/mean_clipped_reward"] = row.pop("eval/mean_reward")
        if result.cut.any():
            row["eval/cut_episodes"] = int(result.cut.sum())
        self.logger.record_row(row)
        if self.verbose:
            print(f"Evaluation at step {self.num_timesteps:,}: {result}")
        self._is_success_buffer = np.ravel(result.info.get(SUCCESS, [])).tolist()
        if self.log_path is not None:
            self.evaluations_timesteps.append(self.num_timesteps)
            self.evaluations_results.append(result.returns.tolist())
            self.evaluations_length.append(result.lengths.tolist())
            self.evaluations_successes.append(self._is_success_buffer)

    def state(self) -> dict[str, Any]:
        children: list[Any] = [getattr(child, "state", dict)() for child in self._children()]
        own = {
            "history": self._history,
            "best_by": self._best_by,
            "children": children,
        }
        latest = {"owed": self._is_owed, "evaluated_at": self._evaluated_at}
        scores = {name: float(getattr(self, name)) for name in _SCORES}
        return {**super().state(), **scores, **own, **latest}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in _SCORES:
            setattr(self, name, manifests.typed(state[name], float, name))
        history = {"successes": [[] for _ in state["history"]["timesteps"]], **state["history"]}
        for name, (attribute, kind) in _HISTORY.items():
            setattr(self, attribute, manifests.typed(history[name], kind, name))
        self._is_owed = bool(state.get("owed"))
        self._evaluated_at = state.get("evaluated_at")
        if state["best_by"] != self._best_by:
            self.best_score = -math.inf
            if self._best_by is None:
                self.best_mean_reward = -math.inf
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


class MaskableEvalCallback(EvalCallback):
    """sb3-contrib's name for `EvalCallback`, which uses any action masks by itself.

    Args:
        use_masking: False is only for an agent that trains without masks.
    """

    def __init__(self, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_masking: bool = checked("use_masking", use_masking, checks.flag)

    def _on_period(self) -> bool:
        if self.model.inputs.masks and not self.use_masking:
            raise SettingError(
                "This agent trains under action masks, and would choose illegal actions without "
                "them. Leave use_masking on, or train with action_masks=False."
            )
        return super()._on_period()


def _table(rows: list[list[float]]) -> Array:
    """NaN fills the rows that are short, as when only some episodes report a success."""
    width = max(map(len, rows))
    return np.array([[*row, *[np.nan] * (width - len(row))] for row in rows])
