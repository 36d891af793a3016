"""Training one step at a time, for callbacks, without paying for a chunk at each."""

import time
from collections.abc import Callable

from rollwright.compilation import sharing
from rollwright.compilation.survey import Same
from rollwright.compilation.watch import Watch
from rollwright.training.driver import ChunkOutput, Stretch
from rollwright.training.engine import Engine

_FIRST_LENGTH, _LONGEST = 16, 1024
_SHORTEST = 3  # steps of a stretch that repay its set-up
_LONGEST_PAUSE = 256  # in chunks of one step
_MOST_SECONDS = 0.1  # to run ahead for, which a stop may waste and a signal must wait


class Stepper:
    """Takes steps from stretches, for as long as each gives what chunks of one step would.

    Whatever else uses the engine ends its stretch. What the engine cannot know of, a change to the
    user's code or to a schedule, is looked for here. Stretches are as long as the earlier ones
    lasted, so callbacks that end each one at once get chunks of one step.
    """

    def __init__(self, engine: Engine, most_steps: Callable[[], int]) -> None:
        self._engine, self._most_steps = engine, most_steps
        self._stretch: Stretch | None = None
        self._length = self._most = _FIRST_LENGTH
        self._pause = self._next_pause = 0
        self._code: list[Same] = []
        self._watch = Watch([])

    def step(self) -> ChunkOutput:
        """One step. If that fills the rollout, the update waits."""
        output = self._stretch.step() if self._stretch is not None and self._holds() else None
        if output is None and (stretch := self._next_stretch()) is not None:
            output = stretch.step()
        if output is None:
            return self._engine.advance(1, hold_last_update=True)[0]
        return self._engine.count(output)

    def update(self) -> ChunkOutput:
        """The update that waits."""
        output = self._stretch.update() if self._stretch is not None and self._holds() else None
        return self._engine.advance(0)[0] if output is None else self._engine.count(output)

    def _holds(self) -> bool:
        assert self._stretch is not None
        if self._stretch.is_closed or self._round is not sharing.current():
            return False
        if self._schedules:
            remaining, values = self._scheduled[self._stretch.updates]
            if [schedule(remaining) for schedule in self._schedules] != values:
                return False
        return not self._watch.has_changed

    def _next_stretch(self) -> Stretch | None:
        engine = self._engine
        if self._stretch is not None:
            self._adapt(self._stretch)
            self._stretch = None
        if self._pause:
            self._pause -= 1
            return None
        warm_up = engine.warm_up_left
        steps = min(self._length, self._most_steps(), engine.steps_left, warm_up or _LONGEST)
        if steps < 2:
            return None
        began = time.perf_counter()
        if (stretch := engine.start_stretch(steps)) is None:
            self._back_off()
            return None
        quick_enough = int(stretch.length * _MOST_SECONDS / max(time.perf_counter() - began, 1e-6))
        self._most = _FIRST_LENGTH if steps == warm_up else quick_enough  # updates cost far more
        self._stretch = stretch
        self._watch_over(stretch)
        return stretch

    def _watch_over(self, stretch: Stretch) -> None:
        engine, code = self._engine, list(map(Same, stretch.code))
        if code != self._code or self._watch.has_changed:
            self._code, self._watch = code, Watch(stretch.code)
        self._round = sharing.current()
        self._schedules = [each.function for each in engine.hyperparameters.tables if each.function]
        if self._schedules:
            points = engine.run.remaining_at(engine.update_steps(stretch.length + 1)).tolist()
            self._scheduled = [(x, [schedule(x) for schedule in self._schedules]) for x in points]

    def _adapt(self, ended: Stretch) -> None:
        if ended.steps < min(ended.length, _SHORTEST):
            self._back_off()
        else:
            self._next_pause = 0
        is_whole = ended.steps == ended.length  # though a rollout's end may have kept it short
        length = max(2 * ended.steps, self._length // 2) if is_whole else ended.steps
        self._length = max(min(length, self._most, _LONGEST), _SHORTEST)

    def _back_off(self) -> None:
        self._pause = self._next_pause
        self._next_pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
