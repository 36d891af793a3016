"""What the engine asks of a driver: to run a chunk of steps and updates, at once or one by one."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.base import EnvBatch, StepResult
from rollwright.envs.values import Array
from rollwright.maths.randomness import Stream, base_keys
from rollwright.training.executors import Executor
from rollwright.training.functions import AgentFunctions, State
from rollwright.training.rollout import RolloutSpec
from rollwright.training.strategies import Strategy
from rollwright.transition import Episode, Transition


class ChunkInput(NamedTuple):
    """Some training to run."""

    start: int
    """The total count of steps before it."""
    steps: int
    """For each environment."""
    hyperparameters: Array
    """One row for each rollout that it touches."""
    hold_last_update: bool
    """Leave a rollout that the last step fills for the next chunk to learn from."""
    strategy: Strategy
    executor: Executor
    steps_left: int
    """Of each environment, from the chunk's start until the run is over."""


@dataclasses.dataclass
class ChunkOutput:
    """What happened in a chunk. After an error, all of it is from before the error."""

    steps: int = 0
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    updates: list[dict[str, float]] = dataclasses.field(default_factory=list)
    error: BaseException | None = None


class Stretch(abc.ABC):
    """A chunk that is taken one step or update at a time, with its set-up paid once.

    Until it is closed, only `cursor`, `running`, `last_step` and `take_writes` may be asked of its
    driver. Where it gives None, it cannot go on, and a chunk must.
    """

    def __init__(self, length: int, code: Sequence[Any]) -> None:
        self.length = length
        """The most steps that it can give."""
        self.code = code
        """Whatever may hold code that it has compiled, and so would not see a change to."""
        self.steps = self.updates = 0
        self.is_closed = False

    @abc.abstractmethod
    def step(self) -> ChunkOutput | None:
        """The next step. If that fills the rollout, the update waits."""

    @abc.abstractmethod
    def update(self) -> ChunkOutput | None:
        """The update that waits."""

    @abc.abstractmethod
    def state(self) -> State:
        """After the updates so far. Any thread may ask."""

    def close(self) -> None:
        """Leave the driver as a chunk of just the steps and updates so far would have."""
        self.is_closed = True


class Snapshot(NamedTuple):
    """A driver's state, for a checkpoint or for another driver."""

    step_count: int
    """Steps that each environment has ever taken, which decide the random keys."""
    rollout: Transition | None
    """The filled rows."""
    episodes: dict[str, Array]
    """A compiled environment's states and the policy's memory of them, by name."""

    @property
    def cursor(self) -> int:
        return 0 if self.rollout is None else len(self.rollout.reward)

    def interrupted(self) -> Transition | None:
        """The rollout, for going on with new episodes: those that it leaves open are truncated."""
        if self.rollout is None:
            return None
        truncated: Any = np.array(self.rollout.truncated)
        truncated[-1] |= ~self.rollout.terminated[-1]
        return self.rollout._replace(truncated=truncated)


class Driver(abc.ABC):
    """Advances the state by any number of steps, updating whenever a rollout is full."""

    max_steps: int
    """The most that one chunk may take."""
    samples: dict[str, Any]
    """The per-sample metrics of the latest update."""

    def __init__(self, envs: EnvBatch, spec: RolloutSpec, seed: int, device: Any) -> None:
        self.envs, self.spec, self.seed, self.device = envs, spec, seed, device
        self.samples = {}
        self.update_key = base_keys(seed, Stream.UPDATE)[0]

    @property
    @abc.abstractmethod
    def cursor(self) -> int:
        """How many rows of the rollout are filled."""

    @property
    @abc.abstractmethod
    def running(self) -> bool:
        """Whether the next step will go on with the episodes of the last."""

    @abc.abstractmethod
    def advance(
        self, functions: AgentFunctions, state: State, chunk: ChunkInput
    ) -> tuple[State, ChunkOutput]:
        """Run a chunk."""

    @abc.abstractmethod
    def stretch(self, functions: AgentFunctions, state: State, chunk: ChunkInput) -> Stretch | None:
        """Begin a chunk, or as much of it as can be taken one step at a time."""

    @abc.abstractmethod
    def last_step(self) -> tuple[Transition, StepResult]:
        """The latest step, as NumPy arrays. Callbacks may write to it, and to what is seen."""

    def take_writes(self) -> None:  # noqa: B027
        """Take in changes to what `last_step` gave, unless that was the driver's own arrays."""

    @abc.abstractmethod
    def last_rollout(self) -> Transition:
        """The raw rollout of the latest update. Valid until the next step."""

    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """The state, as NumPy arrays."""

    @abc.abstractmethod
    def restore(self, snapshot: Snapshot) -> None:
        """Go on from a snapshot; with new episodes, if it has none for these environments."""
