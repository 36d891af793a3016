"""How long Reptile trains on one task."""

import dataclasses

from rollwright.training.callbacks.base import NEVER, ChunkCallback
from rollwright.training.tally import LONGEST


@dataclasses.dataclass(frozen=True)
class Budget:
    """Steps and episodes on one task. Whichever ends first ends it."""

    steps: int | None
    episodes: int | None

    def due_in(self, steps: int, episodes: int, n_envs: int) -> int:
        """Steps of each environment that are sure not to pass it; 0 once it is spent."""
        most = self.steps or (self.episodes or 0) * LONGEST  # in case an episode never ends
        pairs = ((most, steps), (self.episodes, episodes))
        return min(max(-((used - limit) // n_envs), 0) for limit, used in pairs if limit)


class Within(ChunkCallback):
    """Stops training once a budget is spent."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def _left(self) -> int:
        model = self.model
        return self._budget.due_in(model.num_timesteps, model.num_episodes, model.n_envs)

    def due_in(self) -> int:
        return self._left() or NEVER

    def _on_step(self) -> bool:
        return self._left() > 0
