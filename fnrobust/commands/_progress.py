"""What an evaluation shows while it runs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from .. import evaluation
from ..errors import printable


@contextmanager
def progress(*, shown: bool, prefix: str = "") -> Iterator[Callable[[evaluation.Progress], None]]:
    """A bar for each attack on a terminal, and elsewhere a line as each ends."""
    err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=err, transient=True, disable=not (shown and err.is_terminal)
    ) as bar:
        task, previous = bar.add_task("Starting", total=1), 0.0

        def update(now: evaluation.Progress) -> None:
            nonlocal previous
            count = f": {now.robust_correct} of {now.n} stand" * (now.stage != "clean")
            text = printable(prefix + now.stage + count)
            if now.done < previous:
                bar.reset(task, total=1)
            bar.update(task, completed=now.done, description=text)
            if shown and not err.is_terminal and now.done == 1 > previous and now.stage != "clean":
                err.print(text)
            previous = now.done

        yield update


@contextmanager
def silenced(quiet: bool) -> Iterator[None]:
    """If `quiet`, hold back the library's log. What bears on a figure is in its report."""

    def passes(record: logging.LogRecord) -> bool:
        return not quiet

    log = logging.getLogger("fnrobust")
    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
