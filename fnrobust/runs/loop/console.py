"""What a run shows on the terminal. Markup is off, so users' text stays text."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import console, progress
from rich.text import Text

from ...errors import printable

log = logging.getLogger("fnrobust")


class _ImagesPerSecond(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed * task.fields['images']:,.0f} images/s" if task.speed else "")


class Console:
    """Lines and a progress bar, or with `shown` false only warnings, through `logging`."""

    def __init__(self, shown: bool) -> None:
        self._out = console.Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not shown
        )
        self.advance: Callable[[], None] = lambda: None

    def say(self, line: str, *, warning: bool = False, prefix: str = "") -> None:
        line = printable(prefix + line, lines=True)
        if warning:
            log.warning("%s", line, extra={"in_transcript": True})
        else:
            self._out.print(line)

    @contextmanager
    def bar(self, total: int, done: int, images: int) -> Iterator[None]:
        """Show the steps of a run, each of `images` images, and count them with `advance`."""
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _ImagesPerSecond(),
            progress.TimeRemainingColumn(),
            "left",
        )
        hidden = self._out.quiet or not self._out.is_terminal
        with progress.Progress(
            *columns, console=self._out, transient=True, refresh_per_second=2, disable=hidden
        ) as display:
            task = display.add_task("", total=total, completed=done, images=images)
            self.advance = lambda: display.advance(task)
            yield


class _Copier(logging.Handler):
    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "in_transcript"):
            self._note(f"Warning: {record.getMessage()}")
        is_only_handler = log.handlers == [self] and not logging.root.handlers
        if is_only_handler and logging.lastResort:
            logging.lastResort.handle(record)  # Having a handler would otherwise silence it.


@contextmanager
def copy_warnings(note: Callable[[str], None]) -> Iterator[None]:
    """Pass the library's warnings to `note` too, but for those of `Console.say`."""
    handler = _Copier(note)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
