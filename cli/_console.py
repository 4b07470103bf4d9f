"""The terminal. Markup is off, so users' text is always printed as it is."""

from typing import NoReturn

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def fail(message: str, *, status: int) -> NoReturn:
    """Print an error with no traceback, and exit."""
    err.print(f"Error: {message}", style="red")
    raise SystemExit(status)
