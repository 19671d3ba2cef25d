"""Defer SIGINT and SIGTERM until the current step is complete, so that a checkpoint is consistent."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Self

_DUPLICATE_SECONDS = 1.0  # timeout(1) signals the process and then its group, so one request can arrive twice


class Interruption:
    """While entered, the first signal only sets `requested`. A second one raises KeyboardInterrupt immediately.

    On exit, a deferred SIGTERM ends the process if that is its disposition, so that `except KeyboardInterrupt` cannot
    discard it. A signal that the application ignores, or handles with its own function, is left alone.
    """

    def __init__(self) -> None:
        self.requested = self._received_sigterm = False
        self._request_time, self._process_id = 0.0, os.getpid()
        self._previous_handlers: dict[signal.Signals, signal._HANDLER] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handler = signal.getsignal(number)
                if handler is signal.default_int_handler or (number, handler) == (signal.SIGTERM, signal.SIG_DFL):
                    self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self._received_sigterm and self._previous_handlers[signal.SIGTERM] is signal.SIG_DFL:
            signal.raise_signal(signal.SIGTERM)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._received_sigterm |= number == signal.SIGTERM
        if os.getpid() != self._process_id:  # a forked child inherited this handler
            self.__exit__()
            signal.raise_signal(number)
        elif not self.requested:
            self.requested, self._request_time = True, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() - self._request_time > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt
