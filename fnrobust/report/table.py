"""A table as a value, and its writers but for LaTeX. In every format a user's text stays text."""

import csv
import html
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from ..errors import printable
from .notation import escaped


@dataclass(frozen=True)
class Estimate:
    """A figure, with what is known of its spread.

    Attributes:
        deviation: The standard deviation over several runs. It is shown in place of the interval.
        spec: How `format` shows the number. By default it is a fraction, shown as a percentage.
        best: Whether it is the best of its column, which a paper sets in bold.
    """

    value: float
    interval: Sequence[float] | None = None
    deviation: float | None = None
    spec: str = ".2%"
    best: bool = False

    @property
    def number(self) -> str:
        """The figure alone. Before a deviation, it shares that one's percent sign."""
        number = format(self.value, self.spec)
        return number if self.deviation is None else number.removesuffix("%")

    def __str__(self) -> str:
        if self.deviation is not None:
            return f"{self.number} ± {self.deviation:{self.spec}}"
        if self.interval is not None:
            low, high = self.interval
            return f"{self.number} ({low:.1%} to {high:.1%})"
        return self.number


Cell = str | int | Estimate | None
"""None is a figure that was not measured."""


@dataclass(frozen=True)
class Table:
    """Rows of cells. `str` gives aligned columns for the terminal.

    Attributes:
        header: The names of the columns. It is empty for a list of names with their values.
        notes: Sentences that belong under the table.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return as_text(self)


def as_text(table: Table) -> str:
    """Aligned columns. No cell is cut short, however narrow the terminal."""
    header, rows, notes = _escaped(table, str)
    for place, column in enumerate(zip(*table.rows, strict=True)):
        for row, indent in zip(rows, _indents(column), strict=True):
            row[place] = indent + row[place]
    if header:
        rows = [header, *rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]
    return "\n".join(lines + notes)


def as_markdown(table: Table) -> str:
    """A pipe table, with the notes as a list under it."""
    header, rows, notes = _escaped(table, _escape_markdown)
    header = header or [""] * len(rows[0])  # Markdown has no table without one.
    rule = ["---"] * len(header)
    for cells, texts in zip(table.rows, rows, strict=True):
        for place, cell in enumerate(cells):
            if isinstance(cell, int | Estimate):
                rule[place] = "---:"
            if isinstance(cell, Estimate) and cell.best:
                texts[place] = texts[place].replace(cell.number, f"**{cell.number}**", 1)
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    if notes:
        lines += ["", *(f"- {note}" for note in notes)]
    return "\n".join(lines) + "\n"


def as_html(table: Table) -> str:
    """One element, for a page or a notebook."""
    header, rows, notes = _escaped(table, html.escape)
    lines = [_elements("th", header)] if header else []
    for cells, texts in zip(table.rows, rows, strict=True):
        lines.append("".join(map(_html_cell, cells, texts)))
    content = f"<table>{_elements('tr', lines)}</table>{_elements('p', notes)}"
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def as_csv(table: Table) -> str:
    """Figures stay numbers, with columns for the interval and the deviation. Notes are left out."""
    columns: list[Sequence[object]] = []
    for place, name in enumerate(table.header):
        cells = [row[place] for row in table.rows]
        if all(cell is None or isinstance(cell, Estimate) for cell in cells):
            names = [name, f"{name} low", f"{name} high", f"{name} deviation"]
            columns += zip(names, *map(_numbers, cells), strict=True)
        else:
            columns.append([name, *cells])
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    for row in zip(*columns, strict=True) if table.header else table.rows:
        writer.writerow(_escape_csv(cell) if isinstance(cell, str) else cell for cell in row)
    return file.getvalue()


def _escaped(
    table: Table, escape: Callable[[str], str]
) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, the rows and the notes, as text that is safe in one format."""

    def texts(cells: Sequence[Cell]) -> list[str]:
        return [escaped(_text(cell), escape) for cell in cells]

    return texts(table.header), [texts(row) for row in table.rows], texts(table.notes)


def _text(cell: Cell) -> str:
    if cell is None:
        return "unmeasured"
    return cell if isinstance(cell, str) else str(cell)


def _indents(column: Sequence[Cell]) -> list[str]:
    """The spaces before each cell that put the decimal points of the figures under each other."""
    digits = [
        len(cell.number.partition(".")[0]) if isinstance(cell, Estimate) else None
        for cell in column
    ]
    most = max(count or 0 for count in digits)
    return ["" if count is None else " " * (most - count) for count in digits]


def _elements(tag: str, contents: Sequence[str]) -> str:
    return "".join(f"<{tag}>{content}</{tag}>" for content in contents)


def _html_cell(cell: Cell, text: str) -> str:
    """A percentage also goes into the CSS variable `--share`, from which a page can draw a bar."""
    if isinstance(cell, Estimate) and cell.spec.endswith("%"):
        return f'<td style="--share: {cell.value:.1%}">{text}</td>'
    return f"<td>{text}</td>"


def _numbers(cell: Cell) -> list[float | None]:
    if not isinstance(cell, Estimate):
        return [None] * 4
    low, high = cell.interval or (None, None)
    return [cell.value, low, high, cell.deviation]


def _escape_csv(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


_MARKDOWN_MARKUP = re.compile(
    r"""
    [\\`*_\[\]<>|~&$\#!@]   # markup anywhere
    | :(?=\S)               # a URL or an emoji
    | (?<=www)\.            # an address that would become a link
    | ^[-+]                 # an item of a list
    | (?<=^\d)[.)](?=\ )    # an item of a numbered list
    """,
    re.VERBOSE,
)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", text)
