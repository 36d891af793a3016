"""The interface of an algorithm that learns from replay."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.experience.replay.assembly import Parts
from rollwright.experience.transition import Batch
from rollwright.learners.learner import Learner, Update
from rollwright.settings.declaration import redeclared
from rollwright.settings.off_policy import ReplaySettings


class Phase(NamedTuple):
    """Gradient steps on the replay alone, taken once, before the first step of an environment."""

    name: str
    steps: int
    method: str = "update"
    """The learner's, with the arguments of `update`."""


class ReplayLearner(ReplaySettings, Learner):
    """A `Learner` whose `update` is one gradient step on a batch from replay.

    `rw.Agent` stores the transitions, and calls `update` as `train_freq` and `gradient_steps`
    say. While `situation.warming_up`, `act` should explore at random. Here `n_steps` is the
    length of the returns in a batch, as in SB3.
    """

    log_unit: ClassVar[str] = "episodes"
    learns_from_trajectories: ClassVar[bool] = False
    """Whether a batch's axes are `n_steps` single steps, then `batch_size` trajectories."""

    replay: Parts = redeclared(ReplaySettings, "replay", None, check=Parts.coerce)

    @property
    def rollout_length(self) -> int:
        return self.train_freq if isinstance(self.train_freq, int) else 1

    @property
    def phases(self) -> tuple[Phase, ...]:
        """What comes before learning online."""
        return ()

    def warm_up_in(self, total_timesteps: int) -> int:
        """The steps of random warm-up in a run of this length."""
        return self.learning_starts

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

    def after_round(self, networks: Any, state: Any, progress: Array) -> tuple[Any, Any]:
        """Called after each round, which is the gradient steps that follow one collection."""
        return networks, state

    def forgets(self, state: Any) -> Bool[Array, ""] | None:
        """Whether to empty the replay after the round that left this state; None for never."""
        return None
