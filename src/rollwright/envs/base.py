"""The one interface to a batch of environments, compiled or not, and the records of a step."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rollwright.envs.host.wrappers import GET, HAS, Stacking
from rollwright.envs.values import Array
from rollwright.errors import EnvError, RollwrightError, SpaceError
from rollwright.maths.layout import Spaces

if TYPE_CHECKING:  # worker processes import no JAX
    from rollwright.transition import Episode

T = TypeVar("T")
Info = Mapping[str, Any]
Options = Mapping[str, Any] | None

# Info keys by which our wrappers and reporters speak to the collector.
RAW_REWARD = "rollwright.raw_reward"
LIFE_LOST = "rollwright.life_lost"
LOGGED = "log/"
"""An info key that starts with this is logged from each episode's last step, without it."""


record: Callable[[type[T], tuple[Any, ...]], T] = tuple.__new__  # type: ignore[assignment]
"""A named tuple from all its fields, for the path of every step: its constructor is slower."""


class Observed(NamedTuple):
    """What to act on next."""

    observation: Any
    action_mask: Array | None


class StepResult(NamedTuple):
    """One step of every environment. Nothing in it is shared with an environment."""

    next_observation: Any
    """The true successor, from before any reset."""
    reward: Array
    terminated: Array
    truncated: Array
    infos: Sequence[Info]
    observed: Observed
    """The successor again, or the start of a new episode."""
    raw_reward: Array | None = None
    """The reward from beneath any wrappers, if that may differ. Episodes are scored with it."""
    idle: Array | None = None
    """Which environments spent this step on a reset, and so made no transition."""
    life_lost: Array | None = None
    """Where learning sees a termination, but the game, and so the logged episode, goes on."""
    episodes: Sequence["Episode"] = ()
    """Those that it finished, once a collector has scored them."""


class BatchedInfos(Sequence[Info]):
    """A dictionary of batches, read as one dictionary for each environment, on demand.

    As in Gymnasium, `"_name"` says which environments have `"name"`.
    """

    def __init__(self, infos: Info, n_envs: int) -> None:
        self._infos, self._n_envs = infos, n_envs

    def __len__(self) -> int:
        return self._n_envs

    def __getitem__(self, index: Any) -> Any:
        if index >= self._n_envs:
            raise IndexError(index)
        return self._rows(self._infos, [index])[0]

    def __iter__(self) -> Iterator[Info]:
        return iter(self._rows(self._infos, range(self._n_envs)))

    def _rows(self, infos: Info, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in indices]
        for name, batch in infos.items():
            if name.startswith("_") and name[1:] in infos:
                continue
            if isinstance(batch, Mapping):
                column = self._rows(batch, indices)
            elif hasattr(batch, "__len__") and np.shape(batch)[:1] == (self._n_envs,):
                column = [batch[index] for index in indices]
            else:
                continue
            flags = infos.get(f"_{name}")
            for index, row, value in zip(indices, rows, column, strict=True):
                if flags is None or flags[index]:
                    row[name] = value
        return rows


class EnvBatch(abc.ABC):
    """Environments that reset by themselves, and give tidy arrays."""

    n_envs: int
    spaces: Spaces
    backend = "gymnasium"
    stacking = Stacking()
    spec: Any = None
    """The `EnvSpec` that makes more of these, unless they came as an object."""
    given: Any = None
    """The user's own object that these step."""
    vec_env: Any = None
    """Their `VecEnv`, once there is one; see `vec_env_of`."""
    driven_by: object = None
    """Whoever reset these last. Anyone else's idea of the current observation is stale."""
    next_seed: int | None = None
    """What the user has given these for their next reset, as with a `VecEnv`'s `seed`."""
    next_options: Sequence[Options] | None = None
    """Likewise each environment's options, which hold for that reset alone."""
    takes_options = False
    """Whether `reset` heeds `next_options`."""
    monitor_files: Any = None
    """Their `MonitorFiles`, to which whoever steps them adds the finished episodes."""
    clips_rewards = False
    """Whether the rewards are clipped where no score can be had from beneath."""
    assigned: Mapping[str, Mapping[str, Any]] = {}
    """The attributes that the user has changed; see `assignments`."""

    @abc.abstractmethod
    def reset(self, seed: int | None, options: Options = None) -> Observed:
        """Start new episodes; environment i gets `seed + i`. Later resets reuse `options`."""

    @abc.abstractmethod
    def step(self, actions: Any) -> StepResult:
        """Step with a batch of actions that are within their space."""

    @abc.abstractmethod
    def render(self) -> Sequence[Any]:
        """What each environment's `render` gives."""

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of some environments, or read an attribute that is not one."""
        raise EnvError(f"These environments do not give access to {name!r}")

    def ask(self, name: str, *args: Any) -> Any:
        """Call a method that changes nothing, in any one of the environments."""
        return self.call(name, [0], *args)[0]

    @property
    def critic_only(self) -> list[str]:
        """The keys of the observation that a compiled environment within keeps for critics."""
        keys = {step for leaf in self.spaces.observation.leaves for step in leaf.path}
        with contextlib.suppress(EnvError, AttributeError, NotImplementedError):  # no calls
            if keys and self.ask(HAS, "critic_only"):
                return [key for key in self.ask(GET, "critic_only") if key in keys]
        return []

    def set_options(self, options: Sequence[Options]) -> None:
        """Keep these for the next reset."""
        if any(options) and not self.takes_options:
            raise EnvError(
                "These environments cannot be given reset options one by one",
                detail="Pass an id, a factory or a single environment.",
            )
        self.next_options = options if any(options) else None

    def reset_infos(self) -> list[dict[str, Any]]:
        """The info of each environment's latest reset, as far as it is kept."""
        return [{} for _ in range(self.n_envs)]

    def members(self) -> Sequence[Any]:
        """The environments, if each is an object of its own in this process."""
        return ()

    def visit(self, function: Callable[[Any], T], indices: Sequence[int]) -> list[T]:
        """`function(env)` wherever these run; nothing if they are not Gymnasium's objects."""
        members = self.members()
        return [function(members[index]) for index in indices if members]

    def expect_single_steps(self) -> None:  # noqa: B027 - optional
        """From now on Python takes each step, so they may run in whatever way is best for that."""

    def sources(self) -> Sequence[Any]:
        """The objects in this process that anyone must step or reset, to disturb the episodes."""
        return ()

    def parameters(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        """The plain attributes of some environments, as far as they can be seen."""
        return []

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Gymnasium's, if these have any."""
        return self.ask("metadata")

    @property
    def render_mode(self) -> str | None:
        """Gymnasium's, if these have one."""
        with contextlib.suppress(EnvError):
            return self.ask("render_mode")
        return getattr(self.given, "render_mode", None)

    def close(self) -> None:
        """Release the environments."""
        if self.given is not None:
            self.given.close()


def stacked_masks(masks: Sequence[Array | None]) -> Array | None:
    """One batch from each environment's action mask. Either all have one, or none."""
    absent = [mask is None for mask in masks]
    if False not in absent:
        return None
    if True in absent:
        raise EnvError("the action mask is missing", absent.index(True))
    return np.array(masks)


def failure(error: Exception, env: int | None = None) -> RollwrightError:
    """What to raise for an exception from an environment, or from reading its results."""
    if isinstance(error, SpaceError):
        return EnvError(str(error).rstrip("."), env)
    if isinstance(error, RollwrightError):
        return error
    return EnvError(f"{type(error).__name__}: {str(error).rstrip('.')}", env)


class blaming:  # noqa: N801 - read as a function. A generator would cost a microsecond at each step
    """Turn any exception into an error that names the environment."""

    def __init__(self, env: int | None = None) -> None:
        self._env = env

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and (blamed := failure(error, self._env)) is not error:
            raise blamed from error


def refuse_options(options: Options, kind: str) -> None:
    """For environments whose automatic resets cannot be given options."""
    if options:
        raise EnvError(
            f"Reset options cannot reach the automatic resets of {kind}",
            detail="Pass an id, a factory or a single environment.",
        )
