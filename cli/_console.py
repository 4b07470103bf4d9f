"""The terminal. Markup is off, so users' text is always printed as it is."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def show(result: object) -> None:
    """Print a result, once however many processes have it."""
    if _is_first_process():
        out.print(result)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def fail(message: str, *, status: int) -> NoReturn:
    """Print an error with no traceback, and exit."""
    err.print(f"Error: {message}", style="red")
    raise SystemExit(status)


@contextmanager
def stopping_quietly(advice: str = "") -> Iterator[None]:
    """Say what an interrupted command has saved, and exit as a shell expects of its signal."""
    try:
        yield
    except KeyboardInterrupt as stop:
        if _is_first_process():
            err.print(str(stop) or f"Interrupted. {advice}")
        raise SystemExit(128 + getattr(stop, "signal", signal.SIGINT)) from None


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(f"Warning: {record.getMessage()}", style="yellow")


@contextmanager
def warnings_shown() -> Iterator[None]:
    """Print the library's warnings while the block runs."""
    log, handler = logging.getLogger("fnrobust"), _WarningPrinter(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
