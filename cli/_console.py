"""The terminal. Markup is off, so users' text is always printed as it is."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rich.cells import cell_len, set_cell_size
from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, and never cut a cell short. With no rows, print nothing."""
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return
    lines = [list(header), *cells] if header else cells
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for i, line in enumerate(lines):
        text = "  ".join(set_cell_size(cell, w) for cell, w in zip(line, widths, strict=True))
        out.print(text.rstrip(), style="bold" if header and i == 0 else None)
    out.print()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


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
        if os.environ.get("RANK", "0") == "0":
            err.print(str(stop) or f"Interrupted. {advice}")
        raise SystemExit(128 + getattr(stop, "signal", 2)) from None


@contextmanager
def warnings_shown() -> Iterator[None]:
    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            err.print(f"Warning: {record.getMessage()}", style="yellow")

    log, handler = logging.getLogger("fnrobust"), Printer(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
