"""The interface of an algorithm that learns from replay."""

import abc
from typing import Any, ClassVar, Self

from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.experience.replay.assembly import Parts
from rollwright.experience.transition import Batch
from rollwright.learners.learner import Learner, Update
from rollwright.settings.declaration import redeclared
from rollwright.settings.off_policy import ReplaySettings


class ReplayLearner(ReplaySettings, Learner):
    """A `Learner` whose `update` is one gradient step on a batch from replay.

    `rw.Agent` stores the transitions, and calls `update` as `train_freq` and `gradient_steps`
    say. While `situation.warming_up`, `act` should explore at random.
    """

    log_unit: ClassVar[str] = "episodes"

    replay: Parts = redeclared(ReplaySettings, "replay", None, check=Parts.coerce)

    @property
    def rollout_length(self) -> int:
        return self.train_freq if isinstance(self.train_freq, int) else 1

    def adjusted(self, name: str, value: Any) -> Self:
        learner = super().adjusted(name, value)
        if learner.replay.hindsight != self.replay.hindsight:
            raise SettingError("Hindsight is fixed when the agent is made. Pass it to load().")
        return learner

    @abc.abstractmethod
    def update(
        self, networks: Any, state: Any, batch: Batch, key: PRNGKeyArray, progress: Float[Array, ""]
    ) -> Update:
        """Learn from a batch. The metric `errors`, one for each row, sets their priorities."""

    def after_steps(self, networks: Any, state: Any, steps: int, progress: Array) -> Update:
        """Called with the count of steps in each rollout, warm-up too, before any `update`."""
        return Update(networks, state, {})
