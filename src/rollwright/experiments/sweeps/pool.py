"""What a sweep asks of the place where it runs, and what it says to the workers there."""

import abc
import enum
from typing import Any, NamedTuple


class Kind(enum.StrEnum):
    """What a message is about."""

    # To a worker
    TRY = enum.auto()
    """Build the agent of the config in `value`, and answer TRIED or REFUSED."""
    TRAIN = enum.auto()
    """Finish the runs of the `Batch` in `value`."""
    HALT = enum.auto()
    """Save a checkpoint of `run`, and leave it."""
    LEAVE = enum.auto()

    # From a worker
    READY = enum.auto()
    TRIED = enum.auto()
    """`value` is the agent's `Traits`."""
    REFUSED = enum.auto()
    PROGRESS = enum.auto()
    """`value` is the step count."""
    EVALUATED = enum.auto()
    """`value` is the step count and the score."""
    FINISHED = enum.auto()
    HALTED = enum.auto()
    FAILED = enum.auto()
    """`value` is one line on the cause, and the whole error."""
    BLOCKED = enum.auto()
    """A file of the run cannot be written, and `value` says why. That is not the run's fault."""
    LOST = enum.auto()
    """The worker is gone, and `value` says how."""

    # Between machines
    ARRIVED = enum.auto()
    FILE = enum.auto()
    """`value` is a `Piece` of one of the run's files."""


ENDINGS = (Kind.FINISHED, Kind.HALTED, Kind.FAILED)


class Message(NamedTuple):
    """Plain data. A run's name is the path of its folder within the sweep's."""

    kind: str
    run: str = ""
    value: Any = None


class Traits(NamedTuple):
    """What decides how runs of one kind are shared out."""

    width: int
    """How many can be mapped in one compiled program."""
    accelerators: int
    vectorised: bool


class Batch(NamedTuple):
    """Runs for one worker to train together."""

    runs: list[str]
    width: int
    vectorised: bool
    device: int


class Pool(abc.ABC):
    """Workers that come and go. Each says READY whenever it has nothing to do."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many workers there is room for now."""

    @abc.abstractmethod
    def hire(self, count: int) -> None:
        """Have this many workers in all, as soon as there is room."""

    @abc.abstractmethod
    def send(self, worker: str, message: Message) -> None:
        """If the worker is gone, that comes out of `receive`."""

    @abc.abstractmethod
    def receive(self) -> list[tuple[str, Message]]:
        """What the workers have said, after waiting a moment if that is nothing.

        When a run's ending comes out, its files are in the sweep's folder.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Stop every worker."""
