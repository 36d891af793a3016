"""Where log rows go."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollwright.experience.transition import Episode


class Sink(abc.ABC):
    """Receives the log. Only `write` must be written."""

    kind = "custom"
    """The name under which `logger.record(..., exclude=)` skips this sink."""

    def open(self, state: Any) -> None:  # noqa: B027 - optional
        """Training starts. On a resume, `state` is what `state()` gave at the checkpoint."""

    @abc.abstractmethod
    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """One row, under SB3's keys."""

    def write_episodes(self, episodes: Sequence["Episode"]) -> None:  # noqa: B027 - optional
        """Training episodes that have just finished."""

    def tick(self, step: int, total: int) -> None:  # noqa: B027 - optional
        """Called between chunks, with or without a row."""

    def in_phase(self, name: str) -> None:  # noqa: B027 - optional
        """Ticks now count the gradient steps of this phase of pretraining; or with "", steps."""

    def state(self) -> Any:
        """Plain data for a checkpoint: enough to take back what is written after it."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Training has ended, in whatever way."""
