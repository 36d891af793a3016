"""Seeing calls to one object's method, in environments that are the user's own."""

from collections.abc import Callable, Iterable
from typing import Any

_WAYS_TO_ADVANCE = ("reset", "step", "step_wait", "send")  # Gymnasium's, SB3's and EnvPool's


class Hook:
    """While installed, a call of `owner.name(...)` goes to `function(method, ...)`.

    It steps aside for the length of the call, so the owner never sees it among its attributes.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._name, self._function = owner, name, function
        self.is_wanted = True
        """Whether to come back after a call."""

    def install(self) -> None:
        attributes = self._owner.__dict__
        self._method, self._hidden = getattr(self._owner, self._name), attributes.get(self._name)
        attributes[self._name] = self

    def remove(self) -> bool:
        """Whether it was there to remove."""
        attributes = self._owner.__dict__
        if attributes.get(self._name) is not self:
            return False
        if self._hidden is None:
            del attributes[self._name]
        else:
            attributes[self._name] = self._hidden
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_there = self.remove()
        try:
            return self._function(self._method, *args, **kwargs)
        finally:
            if was_there and self.is_wanted:
                self._owner.__dict__[self._name] = self


class _Once(Hook):
    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name, self._note)

    def install(self) -> None:
        if isinstance(earlier := vars(self._owner).get(self._name), _Once):
            earlier.is_wanted = False  # whoever arms has had a turn since
            earlier.remove()
        super().install()

    def _note(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_wanted = False
        return method(*args, **kwargs)


class Tripwire:
    """Tells whether anyone has stepped or reset some environments while it was armed."""

    def __init__(self, sources: Iterable[Any]) -> None:
        self._methods = [
            (source, name)
            for source in sources
            for name in _WAYS_TO_ADVANCE
            if hasattr(source, "__dict__") and hasattr(type(source), name)
        ]
        self._hooks: list[Hook] = []

    @property
    def is_tripped(self) -> bool:
        return not all(hook.is_wanted for hook in self._hooks)

    def arm(self) -> None:
        self._hooks = [_Once(source, name) for source, name in self._methods]
        for hook in self._hooks:
            hook.install()

    def disarm(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
