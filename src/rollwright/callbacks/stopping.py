"""Callbacks that stop training."""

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
        self.reward_threshold: float = checked(
            "reward_threshold", reward_threshold, checks.number()
        )

    def _init_callback(self) -> None:
        if not self._is_child:
            self._best_mean_reward()

    def _best_mean_reward(self) -> float:
        evaluator = self.parent
        while evaluator is not None and not hasattr(evaluator, "best_mean_reward"):
            evaluator = getattr(evaluator, "parent", None)
        if evaluator is None:
            raise SettingError(
                "StopTrainingOnRewardThreshold needs evaluations: pass it as "
                "EvalCallback(callback_on_new_best=...)."
            )
        return float(evaluator.best_mean_reward)

    def _on_step(self) -> bool:
        reached = (best := self._best_mean_reward()) >= self.reward_threshold
        if reached and self.verbose:
            print(f"Stopping: the mean reward has reached {best:.2f}.")
        return not reached
