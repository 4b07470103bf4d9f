"""A table as CSV, Markdown, LaTeX or HTML. In each, a user's text stays text."""

import csv
import html
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import printable


class Estimate(NamedTuple):
    """An accuracy as a fraction, or else a radius, with what is known of its spread.

    Attributes:
        low: With `high`, the ends of its interval.
        deviation: Over several runs. It is shown in place of the interval.
    """

    value: float
    low: float | None
    high: float | None
    deviation: float | None = None
    percent: bool = True

    def __str__(self) -> str:
        form = ".2%" if self.percent else ".4g"
        if self.deviation is not None:
            return f"{format(self.value, form).rstrip('%')} ± {self.deviation:{form}}"
        ends = "" if self.low is None else f" ({self.low:.1%} to {self.high:.1%})"
        return f"{self.value:{form}}{ends}"


Cell = str | int | Estimate | None
"""None is a figure that was not measured."""


class Table(NamedTuple):
    """Cells by the name of their column, and sentences that belong with them."""

    columns: Mapping[str, Sequence[Cell]]
    notes: Sequence[str] = ()

    def rows(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        cells = [self.columns, *zip(*self.columns.values(), strict=True)]
        return [[escape(printable("unmeasured" if c is None else c)) for c in row] for row in cells]


def as_csv(table: Table) -> str:
    """Figures stay numbers, with columns for the interval and the deviation. Notes are left out."""
    flat: dict[str, Sequence[object]] = {}
    for name, cells in table.columns.items():
        if all(cell is None or isinstance(cell, Estimate) for cell in cells):
            for i, suffix in enumerate(("", " low", " high", " deviation")):
                flat[name + suffix] = [c[i] if isinstance(c, Estimate) else "" for c in cells]
        else:
            flat[name] = cells
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    for row in (flat, *zip(*flat.values(), strict=True)):
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    header, *rows = table.rows(_markdown)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    notes = [f"- {_markdown(printable(note))}" for note in table.notes]
    return "\n".join([*lines, *[""] * bool(notes), *notes]) + "\n"


def as_latex(table: Table) -> str:
    """A `tabular` that needs no package. Notes become comments."""
    header, *rows = (" & ".join(row) + r" \\" for row in table.rows(_latex))
    start = rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}"
    lines = [start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, *(f"% {_latex(printable(note))}" for note in table.notes)]) + "\n"


def as_html(table: Table) -> str:
    rows = "".join(
        "<tr>" + "".join(f"<t{'d' if i else 'h'}>{c}</t{'d' if i else 'h'}>" for c in row) + "</tr>"
        for i, row in enumerate(table.rows(html.escape))
    )
    notes = "".join(f"<p>{html.escape(printable(note))}</p>" for note in table.notes)
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{rows}</table>{notes}</div>'


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _markdown(text: str) -> str:
    marks = r"[\\`*_\[\]<>|~&$#!@]|:(?=\S)|(?<=www)\.|^[-+]|(?<=^\d)[.)](?= )"
    return re.sub(marks, r"\\\g<0>", text)


_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{
        character: f"{{{character}}}" for character in "[]*`"
    },  # They mean more after some commands.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
}


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
