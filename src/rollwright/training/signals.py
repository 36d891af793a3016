"""Ctrl-C and SIGTERM, put off until the state is whole."""

import contextvars
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_GRACE_SECONDS = 1.0

_DEFERRING = contextvars.ContextVar["DeferredSignals | None"]("deferring", default=None)


class Interrupted(KeyboardInterrupt):
    """Abandons a callback's work, so that training can stop and save."""


def give_way() -> None:
    """For work that is safe to abandon, such as evaluation: do not keep a signal waiting long."""
    if (signals := _DEFERRING.get()) is not None and signals.is_overdue:
        raise Interrupted


class DeferredSignals:
    """Notes the first signal, and lets a second Ctrl-C through."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None: set outside Python, for good
                    self._earlier[number] = signal.signal(number, self._note)
        self._token = _DEFERRING.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _DEFERRING.reset(self._token)
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received, self._received_at = signal.Signals(number), time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether a signal has waited as long as it should."""
        return self.received is not None and time.monotonic() - self._received_at > _GRACE_SECONDS

    def deliver(self, advice: str) -> None:
        """After leaving the block: do what the signal would have done, with `finally` honoured."""
        if self.received is None:
            return
        handler = self._earlier[self.received]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)
        elif self.received == signal.SIGINT:
            raise KeyboardInterrupt(advice)
        else:
            raise SystemExit(128 + self.received)
