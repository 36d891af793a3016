"""The interface of an algorithm."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.experience.transition import Decision, Situation
from rollwright.maths.layout import Layout
from rollwright.networks.numpy_policy import NumpyPolicy
from rollwright.settings import checks
from rollwright.settings.declaration import setting
from rollwright.settings.schedules import Tunable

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
