"""Who calls a run's compiled program, and keeps its time."""

import time

from rollwright.training.compiling import sized
from rollwright.training.fused import DONATED, Call, Collected, Fused, Updated


class Runner:
    """That of a run with the process to itself."""

    chunk_seconds = 0.4
    """The aim, so that signals and the display are served within a second."""

    def now(self) -> float:
        """A clock of the seconds that the run has cost."""
        return time.perf_counter()

    def advance(self, fused: Fused, call: Call) -> tuple[Collected, Updated]:
        """Run a chunk, or the start of one."""
        return sized(Fused.advance, fused.program.size, DONATED)(fused, *call)
