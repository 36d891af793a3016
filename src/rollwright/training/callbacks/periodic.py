"""What the callbacks that act at intervals share."""

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.training.callbacks.base import ChunkCallback
from rollwright.training.intervals import steps_to_next


class PeriodicCallback(ChunkCallback):
    """Fires every so many total steps, or every so many calls, which is SB3's measure."""

    def __init__(self, every: int | None, calls: tuple[str, int | None], verbose: int) -> None:
        super().__init__(verbose)
        name, period = calls
        if (every is None) == (period is None):
            raise SettingError(f"Give one of every= (total steps) and {name}= (calls).")
        self._counts_calls = every is None
        given = (name, period) if self._counts_calls else ("every", every)
        self._interval: int = checked(*given, checks.count())

    def due_in(self) -> int:
        if self._counts_calls:
            return steps_to_next(self.n_calls, self._interval, 1)
        return steps_to_next(self.model.num_timesteps, self._interval, self.model.n_envs)

    @property
    def _is_due(self) -> bool:
        if self._counts_calls:
            return self.n_calls % self._interval == 0
        return self.num_timesteps // self._interval > self._called_at // self._interval

    def _has_passed_since(self, before: int) -> bool:
        """Whether pretraining has passed a multiple of the interval, counted in gradient steps."""
        now: int = self.model._engine.run.pretraining_steps
        return now // self._interval > before // self._interval
