"""A table as a value, with a writer for each format. In every format a user's text stays text."""

import csv
import html
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from ..errors import printable


@dataclass(frozen=True)
class Estimate:
    """A figure, with what is known of its spread.

    Attributes:
        deviation: The standard deviation over several runs. It is shown in place of the interval.
        spec: How `format` shows the number. By default it is a fraction, shown as a percentage.
    """

    value: float
    interval: Sequence[float] | None = None
    deviation: float | None = None
    spec: str = ".2%"

    def __str__(self) -> str:
        value = format(self.value, self.spec)
        if self.deviation is not None:
            return f"{value.removesuffix('%')} ± {self.deviation:{self.spec}}"
        if self.interval is not None:
            low, high = self.interval
            return f"{value} ({low:.1%} to {high:.1%})"
        return value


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
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    if notes:
        lines += ["", *(f"- {note}" for note in notes)]
    return "\n".join(lines) + "\n"


def as_latex(table: Table) -> str:
    """A `tabular` that needs no package. The notes become comments."""
    header, rows, notes = _escaped(table, _escape_latex)
    alignment = "l" * len(header or rows[0])
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    if header:
        lines += [" & ".join(header) + r" \\", r"\hline"]
    lines += [" & ".join(row) + r" \\" for row in rows]
    lines += [r"\hline", r"\end{tabular}"]
    lines += [f"% {note}" for note in notes]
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
        return [escape(printable("unmeasured" if cell is None else cell)) for cell in cells]

    return texts(table.header), [texts(row) for row in table.rows], texts(table.notes)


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


_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # These would be read as part of a command that comes before them.
    **{character: "{" + character + "}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
}


def _escape_latex(text: str) -> str:
    escaped = text.translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.
