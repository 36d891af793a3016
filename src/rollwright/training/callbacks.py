"""The callback interface that the trainer calls: at every step, or between chunks."""

import contextlib
import contextvars
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollwright.errors import SettingError
from rollwright.logging.logger import Logger
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage import manifests
from rollwright.training.concurrency import Interrupted
from rollwright.training.progress import steps_to_next

NEVER = sys.maxsize
_MOST_CALLS_IN_A_ROW = 1000  # with no step between them

STARTED = contextvars.ContextVar["list[BaseCallback] | None"]("started", default=None)
"""Gathers our callbacks as a run begins, which finds those that have a parent, of any kind."""


class BaseCallback:
    """Subclass this and write `_on_step`, which is called after every step, before any update.

    As in SB3, `_init_callback`, `_on_training_start`, `_on_rollout_start`, `_on_rollout_end` and
    `_on_training_end` may be written too. Write `state` and `restore` to carry data across a
    resume.
    """

    _is_child = True
    """Whether another callback calls this one, when it sees fit, rather than the loop."""
    _has_started = False

    def __init__(self, verbose: int = 0) -> None:
        self.verbose = verbose
        """How much to print."""
        self.model: Any = None
        """The agent in training."""
        self.parent: Any = None
        """The callback whose child this is, if any."""
        self.n_calls = 0
        """Steps of each environment that this callback has seen; or its parent's calls."""
        self.num_timesteps = 0
        """The agent's total steps at the latest call."""
        self.locals: dict[str, Any] = {}
        """SB3's, such as `actions`, `rewards`, `dones`, `infos` and `new_obs`; and `transition`."""
        self.globals: dict[str, Any] = {}
        """Empty; SB3's callbacks expect it."""

    @property
    def logger(self) -> Logger:
        """The agent's, to `record` values in."""
        return self.model.logger

    @property
    def training_env(self) -> Any:
        """The agent's `get_env()`."""
        return self.model.get_env()

    def _init_callback(self) -> None:
        """`self.model` has been set."""

    def _on_training_start(self) -> None:
        """Before the first step of `learn` or `resume`."""

    def _on_rollout_start(self) -> None:
        """Before the first step of a rollout."""

    def _on_step(self) -> bool:
        """After a step of every environment. Return False to stop; the step is kept."""
        return True

    def _on_rollout_end(self) -> None:
        """After the last step of a rollout, before its update."""

    def _on_training_end(self) -> None:
        """After the last step, or a stop."""

    def state(self) -> dict[str, Any]:
        """Plain data to keep in checkpoints."""
        return {"n_calls": self.n_calls}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` gave, before a resume."""
        self.n_calls = manifests.count(state.get("n_calls", self.n_calls), "n_calls")

    # The loop calls these. They have SB3's names, so that SB3's own callbacks work too.

    def init_callback(self, model: Any) -> None:
        self.model, self.num_timesteps, self._has_started = model, model.num_timesteps, False
        if (started := STARTED.get()) is not None and self not in started:
            started.append(self)
        self._init_callback()

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self.locals, self.globals = locals_, globals_
        self.num_timesteps, self._has_started = self.model.num_timesteps, True
        self._on_training_start()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals.update(locals_)
        self.update_child_locals(locals_)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        pass

    def on_step(self) -> bool:
        self.n_calls += 1
        self.num_timesteps = self.model.num_timesteps
        return self._on_step()

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._has_started = False
        self._on_training_end()


class PeriodicCallback(BaseCallback):
    """Subclass this and write `_on_period`, which is called every so many steps, at full speed.

    Training runs compiled in between. The call follows any update at that step, and may read,
    assign or save anything of `self.model`. For a schedule of your own, write `due_in` and
    `_on_step`, which is then called when it is due, and after any other chunk of steps too.

    As a child, it counts its parent's calls as in SB3, and does its work within each.

    Args:
        every: The period in total steps. The call is at the first step at or after each multiple.
        verbose: How much to print.
        every_calls: The period in steps of each environment, which is SB3's measure.
    """

    _is_waiting = False
    """Whether a child has put off its work, until the step that `due_in` names."""
    _called_at = 0
    """The agent's total steps at the call before the latest."""

    def __init__(
        self, every: int | None = None, verbose: int = 0, *, every_calls: int | None = None
    ) -> None:
        super().__init__(verbose)
        if (
            every is not None
            or every_calls is not None
            or _writer(self, "_on_period") is not PeriodicCallback
        ):
            require_one_period(every, "every_calls", every_calls)
        self._period, self._counts_calls = int(every or every_calls or 0), every is None

    def _on_period(self) -> bool | None:
        """Once in each period. Return False to stop."""
        return True

    def due_in(self) -> int:
        """How many steps of each environment may pass before the next call."""
        if not self._period:
            return NEVER
        if self._counts_calls:
            return steps_to_next(self.n_calls, self._period, 1)
        return steps_to_next(self.model.num_timesteps, self._period, self.model.n_envs)

    @property
    def is_due(self) -> bool:
        """Whether a period has ended since the call before this one."""
        if not self._period:
            return False
        if self._counts_calls:
            return self.n_calls % self._period == 0
        return self.has_passed(self._called_at, self.num_timesteps)

    def has_passed(self, before: int, now: int) -> bool:
        """Whether a multiple of the period lies after one count, and at or before the other."""
        return bool(self._period) and now // self._period > before // self._period

    def _on_step(self) -> bool:
        return not (self.is_due and stops(self._on_period()))

    def on_step(self) -> bool:
        self._called_at = self.num_timesteps
        if self._is_child:
            going = super().on_step()
            self.on_settled()
            return going
        steps = (self.model.num_timesteps - self.num_timesteps) // self.model.n_envs
        self.n_calls += steps
        self.num_timesteps = self.model.num_timesteps
        return self._on_step() if steps or not self.due_in() else True

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        """A block of pretraining has followed `before` gradient steps. Return False to stop."""
        return True

    def on_settled(self) -> None:
        """Every callback has had its call, and the log is written: the moment to save."""

    def on_interrupt(self) -> str | None:
        """A signal has stopped training. Return the path of anything saved to resume from."""
        return None


def require_one_period(every: Any, name: str, calls: Any) -> None:
    """Check a period that is given either in total steps, or in calls under this name."""
    if (every is None) == (calls is None):
        raise SettingError(f"Give one of every= (total steps) and {name}= (calls).")
    checked(*((name, calls) if every is None else ("every", every)), checks.count())


def stops(answer: Any) -> bool:
    """Whether a callback's answer means stop. Forgetting to return does not."""
    return answer is not None and not answer


def _writer(callback: object, method: str) -> type:
    return next(base for base in type(callback).__mro__ if method in vars(base))


def may_overwrite_its_state(companion: object) -> bool:
    """Whether it is a callback whose user has written both `restore` and `_on_training_start`."""
    return all(
        any(hook in vars(base) for base in type(companion).__mro__)
        and not _writer(companion, hook).__module__.startswith("rollwright.")
        for hook in ("restore", "_on_training_start")
    )


def _needs_every_step(callback: object) -> bool:
    """Whether it has a hook for single steps or rollouts, whose writer did not say when it is due.

    So a subclass of `EvalCallback` that overrides `_on_step` is called as it would be in SB3.
    """
    if not isinstance(callback, PeriodicCallback):
        return True
    scheduled = _writer(callback, "due_in").__mro__
    return any(_writer(callback, hook) not in scheduled for hook in ("on_step", "_on_step")) or any(
        _writer(callback, f"{prefix}on_rollout_{end}") is not BaseCallback
        for prefix in ("", "_")
        for end in ("start", "end")
    )


class CallbackList(BaseCallback):
    """Several `callbacks` as one, called in order. A plain list does as well."""

    def __init__(self, callbacks: Any = None) -> None:
        super().__init__()
        self.callbacks: list[Any] = list(flatten(callbacks))

    # The loop takes a list apart. These serve one that is a child.

    def _init_callback(self) -> None:
        for each in self.callbacks:
            each.parent = self.parent
            each.init_callback(self.model)

    def _on_training_start(self) -> None:
        for each in self.callbacks:
            each.on_training_start(self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        for each in self.callbacks:
            each.on_rollout_start()

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for each in self.callbacks:
            each.update_locals(locals_)

    def _on_step(self) -> bool:
        answers = [each.on_step() for each in self.callbacks]  # all, even after a stop
        return not any(map(stops, answers))

    def _on_rollout_end(self) -> None:
        for each in self.callbacks:
            each.on_rollout_end()

    def _on_training_end(self) -> None:
        for each in self.callbacks:
            each.on_training_end()


class ConvertCallback(BaseCallback):
    """Makes a callback of a function, as `learn` does by itself.

    Args:
        callback: A function of `(locals, globals)`, which returns False to stop; or None.
        verbose: How much to print.
    """

    def __init__(self, callback: Callable[..., Any] | None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = checked("callback", callback, checks.optional(checks.function))

    def _on_step(self) -> bool:
        return self.callback is None or not stops(self.callback(self.locals, self.globals))


def flatten(callback: Any) -> Iterator[Any]:
    """The callbacks in lists within lists. A function becomes one."""
    if type(callback).__name__ == "CallbackList":  # ours or SB3's
        callback = callback.callbacks
    if isinstance(callback, list | tuple):
        for each in callback:
            yield from flatten(each)
    elif isinstance(callback, type):
        raise SettingError(f"callback must be an instance: write {callback.__name__}().")
    elif hasattr(callback, "on_step"):
        if not hasattr(callback, "n_calls"):
            raise SettingError(f"{type(callback).__name__}.__init__ must call super().__init__().")
        yield callback
    elif callable(callback):
        yield ConvertCallback(callback)
    elif callback is not None:
        raise SettingError(f"callback must be a BaseCallback, or a list of them, got {callback!r}.")


class Dispatcher:
    """Calls the callbacks of one run.

    A child's steps come from its parent. All else that ours need, SB3's parents do not pass on, so
    it comes from here.
    """

    def __init__(self, callbacks: Any) -> None:
        self._callbacks = list(flatten(callbacks))
        self._periodic = [each for each in self._callbacks if isinstance(each, PeriodicCallback)]
        self._between_chunks = [each for each in self._periodic if not _needs_every_step(each)]
        self.stepwise = [each for each in self._callbacks if each not in self._between_chunks]
        self.children: list[BaseCallback] = []
        """Those of ours that other callbacks hold, once they have been started."""
        self._periodic_children: list[PeriodicCallback] = []
        self.has_periodic = bool(self._periodic)
        """Whether `on_chunk` and `on_settled` have anyone to call."""
        self._calls_in_a_row = (-1, 0)
        """A step count, and how many chunks have ended at it."""

    def start(self, model: Any) -> None:
        self._model = model
        started: list[BaseCallback] = []
        token = STARTED.set(started)
        try:
            for each in self._callbacks:
                each._is_child = False
                each.init_callback(model)
        finally:
            STARTED.reset(token)
        self.children = [each for each in started if each not in self._callbacks]
        for child in self.children:
            child._is_child = True
        self._periodic_children = [c for c in self.children if isinstance(c, PeriodicCallback)]
        self.has_periodic |= bool(self._periodic_children)

    def on_training_start(self, locals_: dict[str, Any]) -> None:
        for each in (*self._callbacks, *self.children):
            if each in self._callbacks or not each._has_started:
                with contextlib.suppress(Interrupted):
                    each.on_training_start(locals_.copy(), {})
        if self._model.is_finished and not self.due_in():  # a signal cut its last work short
            _all_go_on(self._between_chunks, "on_step")

    def due_in(self) -> int:
        if not self.has_periodic:
            return NEVER
        waiting = (child for child in self._periodic_children if child._is_waiting)
        return min(map(_due_in, (*self._between_chunks, *waiting)), default=NEVER)

    def on_rollout_start(self) -> None:
        _all_go_on(self.stepwise, "on_rollout_start")

    def update_locals(self, locals_: dict[str, Any]) -> None:
        for each in self._callbacks:
            each.update_locals(locals_)

    def on_each_step(self) -> bool:
        return _all_go_on(self.stepwise, "on_step")

    def on_rollout_end(self) -> None:
        _all_go_on(self.stepwise, "on_rollout_end")

    def on_chunk(self) -> bool:
        if not self._between_chunks:
            return True
        going = _all_go_on(self._between_chunks, "on_step")
        at_step, calls = self._calls_in_a_row
        calls = calls + 1 if at_step == self._model.num_timesteps else 0
        self._calls_in_a_row = self._model.num_timesteps, calls
        if calls > _MOST_CALLS_IN_A_ROW and not self.due_in():
            stuck = min(self._between_chunks, key=_due_in)
            raise SettingError(
                f"{type(stuck).__name__}.due_in keeps returning 0, so training cannot take a step. "
                "Once its call is made, it must return at least 1."
            )
        return going

    def on_pretraining(self, before: int, *, phase_ended: bool) -> bool:
        return _all_go_on(self._periodic, "on_pretraining", before, phase_ended=phase_ended)

    def on_settled(self) -> None:
        for each in (*self._periodic, *self._periodic_children):
            each.on_settled()

    def on_interrupt(self) -> list[str]:
        paths = [each.on_interrupt() for each in (*self._periodic, *self._periodic_children)]
        return list(filter(None, paths))

    def on_training_end(self) -> None:
        for each in (*self._callbacks, *self.children):
            if each in self._callbacks or each._has_started:
                with contextlib.suppress(Interrupted):
                    each.on_training_end()


def _due_in(callback: PeriodicCallback) -> int:
    steps = callback.due_in()
    if not (isinstance(steps, int | float | np.number) and steps >= 0):
        raise SettingError(
            f"{type(callback).__name__}.due_in must return a count, got {steps!r:.60}."
        )
    return math.ceil(min(steps, NEVER))


def _all_go_on(callbacks: Sequence[Any], method: str, *args: Any, **kwargs: Any) -> bool:
    """All are called, even after one has asked to stop, or has given way to a signal."""
    going = True
    for each in callbacks:
        try:
            going &= not stops(getattr(each, method)(*args, **kwargs))
        except Interrupted:
            going = False
    return going
