"""Ctrl-C and SIGTERM, put off until the state is whole."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredSignals:
    """Notes the first signal, and lets a second Ctrl-C through."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None: set outside Python, for good
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)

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
