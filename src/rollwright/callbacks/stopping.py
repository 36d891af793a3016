"""Callbacks that stop training."""

import math
from typing import Any

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import manifests
from rollwright.training.callbacks import NEVER, BaseCallback, PeriodicCallback


class StopAtStep(PeriodicCallback):
    """Stop at the first step count at or after `step`, even inside a rollout.

    A run that starts at or beyond it is not stopped, so `resume` goes on to the end.
    """

    def __init__(self, step: int) -> None:
        super().__init__()
        self._step: int = checked("step", step, checks.count())

    def due_in(self) -> int:
        ahead = self._step - self.model.num_timesteps
        return int(-(-ahead // self.model.n_envs)) if ahead > 0 else NEVER

    def _on_step(self) -> bool:
        return not self._called_at < self._step <= self.num_timesteps


class StopTrainingOnMaxEpisodes(PeriodicCallback):
    """Stop after `max_episodes` for each environment: as in SB3, that many times `n_envs`."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose=verbose)
        self.max_episodes: int = checked("max_episodes", max_episodes, checks.count())
        self.n_episodes = 0
        """Those that have ended so far, in all environments."""

    def _on_training_start(self) -> None:
        self._uncounted = self.model.num_episodes - self.n_episodes

    @property
    def _left(self) -> int:
        return int(self.max_episodes * self.model.n_envs - self.n_episodes)

    def due_in(self) -> int:
        return max(int(self._left // self.model.n_envs), 1)  # a step ends at most n_envs episodes

    def _on_step(self) -> bool:
        self.n_episodes = self.model.num_episodes - self._uncounted
        if self._left <= 0 and self.verbose:
            print(f"Stopping after {self.n_episodes} episodes.")
        return self._left > 0

    def state(self) -> dict[str, int]:
        return {**super().state(), "n_episodes": self.n_episodes}

    def restore(self, state: dict[str, int]) -> None:
        super().restore(state)
        self.n_episodes = manifests.count(state["n_episodes"], "n_episodes")


class StopTrainingOnRewardThreshold(BaseCallback):
    """Stop once an evaluation's mean return reaches `reward_threshold`.

    Give it to `EvalCallback`, as `callback_on_new_best`.
    """

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        if reward_threshold not in (math.inf, -math.inf):
            checked("reward_threshold", reward_threshold, checks.number())
        self.reward_threshold = float(reward_threshold)

    def _init_callback(self) -> None:
        if not self._is_child:
            _evaluator(self, "callback_on_new_best")

    def _on_step(self) -> bool:
        best = float(_evaluator(self, "callback_on_new_best").best_mean_reward)
        reached = best >= self.reward_threshold
        if reached and self.verbose:
            print(f"Stopping: the mean reward has reached {best:.2f}.")
        return not reached


class StopTrainingOnNoModelImprovement(BaseCallback):
    """Stop once evaluations have stopped giving new best scores.

    Give it to `EvalCallback`, as `callback_after_eval`.

    Args:
        max_no_improvement_evals: How many evaluations in a row may fail to improve. The next stops.
        min_evals: How many evaluations to let pass before counting.
        verbose: From 1, say why it stops.
    """

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_no_improvement_evals: int = checked(
            "max_no_improvement_evals", max_no_improvement_evals, checks.count(0)
        )
        self.min_evals: int = checked("min_evals", min_evals, checks.count(0))
        self.last_best_mean_reward = -math.inf
        self.no_improvement_evals = 0
        """How many in a row have not improved."""

    def _init_callback(self) -> None:
        if not self._is_child:
            _evaluator(self, "callback_after_eval")

    def _on_step(self) -> bool:
        evaluator = _evaluator(self, "callback_after_eval")
        by_info = getattr(evaluator, "_best_by", None)
        best = float(evaluator.best_score if by_info else evaluator.best_mean_reward)
        has_improved, self.last_best_mean_reward = best > self.last_best_mean_reward, best
        if self.n_calls > self.min_evals:
            self.no_improvement_evals = 0 if has_improved else self.no_improvement_evals + 1
        is_stuck = self.no_improvement_evals > self.max_no_improvement_evals
        if is_stuck and self.verbose:
            print(f"Stopping: no new best model in {self.no_improvement_evals} evaluations.")
        return not is_stuck

    def state(self) -> dict[str, Any]:
        own = {"best": self.last_best_mean_reward, "failures": self.no_improvement_evals}
        return {**super().state(), **own}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.last_best_mean_reward = manifests.typed(state["best"], float, "best")
        self.no_improvement_evals = manifests.count(state["failures"], "failures")


def _evaluator(child: BaseCallback, argument: str) -> Any:
    """The nearest of its ancestors that evaluates."""
    evaluator = child.parent
    while evaluator is not None and not hasattr(evaluator, "best_mean_reward"):
        evaluator = getattr(evaluator, "parent", None)
    if evaluator is None:
        raise SettingError(
            f"{type(child).__name__} needs evaluations: pass it as EvalCallback({argument}=...)."
        )
    return evaluator
