"""Ctrl-C and SIGTERM, turned into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Resumable(BaseException):
    """A stop or a failure to write, after which a run can go on. `advice` says how."""

    advice = "To continue, make the same call with resume=True."

    def __str__(self) -> str:
        return f"{super().__str__()} {self.advice}"


class Interrupted(Resumable, KeyboardInterrupt):
    """A run was asked to stop, and has saved its state. `signal` is the signal's number."""

    def __init__(self, message: str, signal: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = signal


class StopRequested(Exception):
    """Validation was given up on all processes, because one was asked to stop."""


@dataclass
class StopRequest:
    """`signal` is the number of the signal that has arrived, or 0."""

    signal: int = 0

    @property
    def made(self) -> bool:
        return self.signal != 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Note the signals and carry on. A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    with handling_stop_signals(note):
        yield request


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM within the block. Only the main thread can do that."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, former in previous.items():
            # None stands for a handler that was installed from C, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if former is None else former)
