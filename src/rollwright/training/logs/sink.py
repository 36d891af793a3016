"""Where log rows go."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollwright.experience.transition import Episode


class Sink(abc.ABC):
    """Receives the log. Subclass it, write `write`, and pass it to `learn(sinks=[...])`."""

    kind = "custom"
    """The name under which `logger.record(..., exclude=)` skips this sink."""

    def open(self, state: Any) -> None:  # noqa: B027 - optional
        """Training starts. On a resume, `state` is what `state()` gave; otherwise it is None."""

    @abc.abstractmethod
    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Take one row: numbers and text under SB3's keys, as of `step` total steps."""

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:  # noqa: B027 - optional
        """Take the training episodes that have just finished.

        Each has `step`, `env` (its index), `reward` (the raw return), `length` and `info`.
        """

    def tick(self, step: int, total: int) -> None:  # noqa: B027 - optional
        """Called about once a second or more, with or without a row: the moment to flush."""

    def in_phase(self, name: str) -> None:  # noqa: B027 - optional
        """Ticks now count the gradient steps of this phase of pretraining; or with "", steps."""

    def state(self) -> Any:
        """Plain data for a checkpoint: enough to take back what is written after it."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Training has ended, in whatever way."""
