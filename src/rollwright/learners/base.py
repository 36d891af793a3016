"""The interfaces of algorithms that learn from rollouts, and from replay."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from gymnasium import Space
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.maths.layout import Layout
from rollwright.networks.numpy_policy import NumpyPolicy
from rollwright.replay.sampling import Parts
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.off_policy import ReplaySettings
from rollwright.settings.schedules import Tunable
from rollwright.transition import Batch, Decision, Situation

_OF_FIRST_WEIGHTS = ("log_std_init", "ortho_init")


class Update(NamedTuple):
    """The result of learning from one rollout."""

    networks: Any
    """The new networks, with the structure of those from `init`."""
    state: Any
    """The rest of the learner's new state."""
    metrics: Mapping[str, ArrayLike]
    """Scalars are logged under `train/`, unless their name has a `/`. Arrays are kept as the
    update's per-sample data. If one whose name ends in `loss`, `gradient_norm` or `errors` is not
    finite, training stops. `n_updates` says how many updates this counts as; by default, one."""


class Learner(Tunable, abc.ABC):
    """An algorithm as three pure functions. `rw.Agent` supplies everything else.

    Declare hyperparameters as annotated class attributes. Each `float` may be given a schedule,
    and reaches `act` and `update` as a traced scalar, so changing it compiles nothing.
    """

    log_unit: ClassVar[str] = "updates"
    """What `log_interval` counts."""
    stays_finite: ClassVar[bool] = False
    """Whether `update` itself skips a step that is not finite, and reports such a loss or norm.
    That saves checking and copying every parameter afterwards."""

    n_steps: int = setting(128, checks.count(), "steps of each environment between updates")
    gamma: float = setting(0.99, checks.number(0, 1), "discount")

    @property
    def rollout_length(self) -> int:
        """Steps of each environment between updates."""
        return self.n_steps

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's settings, with those that were passed to `load`."""
        values = {**saved, **given}
        if "policy_kwargs" in given:
            values["policy_kwargs"] = {**saved["policy_kwargs"], **given["policy_kwargs"]}
            refuse_restart(saved["policy_kwargs"], values["policy_kwargs"], *_OF_FIRST_WEIGHTS)
        return values

    def adjusted(self, name: str, value: Any) -> Self:
        """A copy with one hyperparameter assigned, for networks that exist already."""
        return self.replace(**{name: value})

    def outside_training(self) -> Self:
        """The learner that acts in `predict`, evaluation and `collect`."""
        return self

    def _in_numpy(self, networks: Any, actions: Layout, progress: Any) -> NumpyPolicy | None:
        """`act` without JAX, for host environments. Here each number is a column of rows."""
        return None

    @abc.abstractmethod
    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[Any, Any]:
        """The networks that act, and the rest of the learner's state. Both are pytrees."""

    def initial_memory(self, networks: Any) -> Any:
        """One environment's memory at the start of an episode."""
        return None

    @abc.abstractmethod
    def act(self, networks: Any, situation: Situation, key: PRNGKeyArray) -> Decision:
        """Choose an action in one environment."""

    @abc.abstractmethod
    def update(
        self,
        networks: Any,
        state: Any,
        rollout: Any,
        key: PRNGKeyArray,
        progress: Float[Array, ""],
        /,
    ) -> Update:
        """Learn from a `Transition` whose axes are time and environments. `progress` rises to 1."""


def refuse_restart(saved: Mapping[str, Any], values: Mapping[str, Any], *names: str) -> None:
    """These settings only choose the first parameters, so changing them in `load` does nothing."""
    for name in names:
        if values.get(name) != saved.get(name):
            raise SettingError(
                f"{name} only sets where new parameters start, but load() takes the saved ones. "
                "Leave it out, and change parameters with set_parameters."
            )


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
