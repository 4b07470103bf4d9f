"""What an evaluation shows while it runs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ... import evaluation
from ...errors import printable


@contextmanager
def progress(*, shown: bool) -> Iterator[Callable[[evaluation.Progress], None]]:
    """A bar for each stage on a terminal, and elsewhere a line as each attack ends."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
    has_bar = shown and console.is_terminal
    has_lines = shown and not console.is_terminal
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not has_bar) as bar:
        task = bar.add_task("Starting", total=1)
        previous = 0.0

        def update(now: evaluation.Progress) -> None:
            nonlocal previous
            text = printable(now.stage)
            if now.is_attack:
                text += f": {now.robust_correct} of {now.n} stand"
            if now.done < previous:
                bar.reset(task, total=1)
            bar.update(task, completed=now.done, description=text)
            has_just_ended = now.done == 1 and previous < 1
            if has_lines and has_just_ended and now.is_attack:
                console.print(text)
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
