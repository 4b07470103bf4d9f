"""Results as lines of text. No markup is read, and control characters are written out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.text import Text

from ..errors import printable
from .table import Table, as_text


class Line(NamedTuple):
    """One line, with a style of rich's, such as "bold"."""

    text: str = ""
    style: str = ""


class Printed:
    """Something that `print` shows as plain text, and a terminal or a notebook with styles."""

    def _lines(self) -> Iterator[Line]:
        raise NotImplementedError

    def __rich__(self) -> Text:
        text = Text("\n").join(Text(printable(line.text), line.style) for line in self._lines())
        text.rstrip()
        return text

    def __str__(self) -> str:
        return self.__rich__().plain

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def table_lines(table: Table) -> Iterator[Line]:
    """A table with its header in bold, and a blank line after it. With no rows there is nothing."""
    if not table.rows:
        return
    first, *others = as_text(table).split("\n")
    yield Line(first, "bold" if table.header else "")
    yield from map(Line, others)
    yield Line()
