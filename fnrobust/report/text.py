"""Results as lines of text. No markup is read, and control characters are written out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from ..errors import printable


class Line(NamedTuple):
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


def columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Line]:
    """Aligned columns and a blank line. No cell is cut short. With no rows there is nothing."""
    if not (cells := [[printable(cell) for cell in row] for row in rows]):
        return
    lines = [list(map(printable, header)), *cells] if header else cells
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for i, line in enumerate(lines):
        text = "  ".join(set_cell_size(cell, w) for cell, w in zip(line, widths, strict=True))
        yield Line(text.rstrip(), "bold" if header and i == 0 else "")
    yield Line()
