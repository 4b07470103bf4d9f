"""Ctrl-C and SIGTERM, turned into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Resumable(BaseException):
    """Ends a run that can be continued. `advice` says how, at the end of the message."""

    advice = "To continue, make the same call with resume=True."

    def __str__(self) -> str:
        return f"{super().__str__()} {self.advice}"


class Interrupted(Resumable, KeyboardInterrupt):
    """A run was asked to stop, and has saved its state. `signal` is the signal's number."""

    def __init__(self, message: str, signal: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = signal


@dataclass
class Request:
    """The signal that has arrived, or 0."""

    signal: int = 0


@contextmanager
def stop_requests() -> Iterator[Request]:
    """Note the signals and carry on. A second Ctrl-C interrupts at once."""
    request = Request()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT == request.signal:
            raise KeyboardInterrupt
        request.signal = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
