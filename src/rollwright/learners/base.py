"""The interfaces of algorithms that learn from rollouts and from replay, and of trained rewards."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.learners import step
from rollwright.learners.prediction import Prediction
from rollwright.replay.sampling import Parts
from rollwright.settings import checks
from rollwright.settings.declaration import redeclared, setting
from rollwright.settings.off_policy import ReplaySettings
from rollwright.settings.schedules import Tunable
from rollwright.transition import Batch, Decision, Situation, Transition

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
    needs_raw_rewards: ClassVar[bool] = False
    """Whether a normaliser must leave the rewards of its rollouts as they are."""
    is_training: ClassVar[bool] = True
    """False in the copy that `acting_only` gives."""

    n_steps: int = setting(128, checks.count(), "steps of each environment between updates")
    gamma: float = setting(0.99, checks.number(0, 1), "discount")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        step.check_overrides(cls)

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

    def with_traced(self, **values: ArrayLike) -> Self:
        """A copy with some hyperparameters replaced, unchecked. It is for use inside `update`."""
        if unknown := values.keys() - self.values().keys():
            raise SettingError(f"{type(self).__name__} has no hyperparameter {min(unknown)!r}.")
        learner = copy.copy(self)
        vars(learner).update(values)
        return learner

    def require_envs(self, n_envs: int) -> None:
        """Raise a `SettingError` if this count of environments does not suit the learner."""

    def batch_sizes(self, n_envs: int) -> dict[str, int] | None:
        """For `n_devices`: the size of each batch that `update` splits among devices, by name.

        None refuses several devices.
        """
        return None

    def sync_targets(self, networks: Any) -> Any:
        """The networks, with any lagging copies made equal to what they follow."""
        return networks

    def outside_training(self) -> Self:
        """The learner that acts in `predict`, evaluation and `collect`."""
        return self

    def acting_only(self) -> Self:
        """A copy whose `is_training` is False, for `outside_training` to return."""
        kind: Any = type(self)
        return _acting_only(kind)(**self.values()) if self.is_training else self

    @property
    def critic_only(self) -> tuple[str, ...]:
        """Keys of an observation that acting does not need: those in its `policy_kwargs`."""
        return getattr(getattr(self, "policy_kwargs", None), "critic_only", ())

    def with_critic_only(self, keys: Sequence[str]) -> Self:
        """A copy whose new networks show these keys too only to the critic."""
        if not keys:
            return self
        options = getattr(self, "policy_kwargs", None)
        try:
            if not hasattr(options, "critic_only"):
                raise SettingError("It has no such policy_kwargs.")
            hidden = {"critic_only": (*self.critic_only, *keys)}
            return self.replace(policy_kwargs=options.changed() | hidden)  # type: ignore[union-attr]
        except SettingError as error:
            raise SettingError(
                f"{type(self).__name__} cannot keep {keys[0]!r} from its actor. {error} Or leave "
                "that out: a suite's task takes privileged=False, and MAPPO central_critic=False."
            ) from None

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

    def prediction(self, networks: Any, situation: Situation) -> Prediction:
        """The distribution and the values that `model.policy` shows. Training never asks."""
        return Prediction()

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


@functools.lru_cache(maxsize=256)
def _acting_only(kind: type) -> Any:
    """A class and not an attribute, since equal settings of one class share compiled code."""
    return type(kind.__name__, (kind,), {"is_training": False, "__module__": kind.__module__})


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
    """Its metrics are logged under this."""
    steps: int
    """How many gradient steps it takes."""
    method: str = "update"
    """The name of the learner's method that takes them, with the arguments of `update`."""
    data: str | None = None
    """The name of a setting that may hold other data to draw from, in place of the replay."""


class Round(NamedTuple):
    """Where a gradient step stands among those that follow one rollout."""

    step: Int[Array, ""]
    """Counted from 0."""
    steps: Int[Array, ""]
    """How many the round has."""
    key: PRNGKeyArray
    """The same for the whole round."""
    newest: Callable[[], Batch]
    """Gives each environment's latest transition, repeated to fill a batch."""


class ReplayLearner(ReplaySettings, Learner):
    """A `Learner` whose `update` is one gradient step on a batch from replay.

    `rw.Agent` stores the transitions, and calls `update` as `train_freq` and `gradient_steps`
    say. While `situation.warming_up`, `act` should explore at random. Here `n_steps` is the
    length of the returns in a batch, as in SB3.
    """

    log_unit: ClassVar[str] = "episodes"
    learns_from_trajectories: ClassVar[bool] = False
    """Whether a batch's axes are `n_steps` single steps, then `batch_size` trajectories."""
    stores_steps: ClassVar[bool] = True
    """Whether its own transitions go into the replay. If not, that holds its demonstrations."""

    replay: Parts = redeclared(ReplaySettings, "replay", None, check=Parts.coerce)

    @property
    def rollout_length(self) -> int:
        return self.train_freq if isinstance(self.train_freq, int) else 1

    @property
    def sequences(self) -> tuple[int, int] | None:
        """For networks with a `RecurrentEncoder`: the length of a batch's sequences, and that of
        their burn-in. Its observations are then each a `History`."""
        return None

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        if self.sequences is not None and isinstance(self.replay, Parts):
            self.replay.require_sequences()

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The gradient steps on the demonstrations that come before learning online."""
        return ()

    @property
    def needs_demonstrations(self) -> bool:
        """Whether an agent without `demonstrations` is refused. By default, if there are phases."""
        return bool(self.phases)

    def require_envs(self, n_envs: int) -> None:
        if self.include_newest:
            self.require_room_for_newest(n_envs)

    def require_room_for_newest(self, n_envs: int) -> None:
        """Refuse a `batch_size` too small for `Round.newest` in this many environments."""
        if n_envs + self.include_newest > self.batch_size:
            raise SettingError(
                f"A batch of {self.batch_size} has no room for the newest transitions of "
                f"{n_envs} environments. Raise batch_size."
            )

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

    def before_update(self, batch: Batch, round: Round) -> tuple[Self, Batch]:
        """The learner and the batch for one gradient step of a round. Phases have no rounds.

        Return `with_traced(...)` to change a hyperparameter for this step alone.
        """
        return self, batch

    def after_round(
        self, networks: Any, state: Any, progress: Array, start: Any
    ) -> tuple[Any, Any]:
        """The networks and state after a round, which began with the networks `start`."""
        return networks, state

    def forgets(self, state: Any) -> Bool[Array, ""] | None:
        """Whether to empty the replay after the round that left this state; None for never."""
        return None


RewardFunction = Callable[[Transition], ArrayLike]


class Reward(Tunable, abc.ABC):
    """A reward with a state, which is trained, saved and resumed with the agent.

    Give an instance as `reward_fn=`. Write `reward`, and whichever of the others you need, in JAX.
    They all see raw transitions. Declare hyperparameters as annotated class attributes; each
    `float` takes a schedule.
    """

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> Any:
        """The first state: any pytree."""
        return None

    @abc.abstractmethod
    def reward(self, state: Any, transition: Transition) -> ArrayLike:
        """The reward to learn from, for one transition. Replay asks anew each time it draws it."""

    def rewards(self, state: Any, batch: Transition) -> Float[Array, " batch"]:
        """`reward` for each row of a batch. Override it for networks that take whole batches."""
        return jax.vmap(lambda transition: self.reward(state, transition))(batch)  # type: ignore[return-value]

    def observe(self, state: Any, rollout: Transition) -> tuple[Any, Mapping[str, ArrayLike]]:
        """The state once it has seen a new rollout, and scalars to log as `rollout/reward_NAME`.

        Each step comes here once, in order, before it is rewarded: keep counts and statistics here.
        The rollout's axes are time and environments.
        """
        return state, {}

    def update(
        self, state: Any, batch: Transition, key: PRNGKeyArray
    ) -> tuple[Any, Mapping[str, ArrayLike]]:
        """The state once it has learned from a batch, and scalars to log as `train/reward_NAME`.

        It follows each of the learner's updates: train networks here. The batch has one axis, and
        holds the whole rollout, or the single steps that were drawn from replay.
        """
        return state, {}

    def describe(self) -> dict[str, Any] | None:
        return None  # a file cannot hold its code
