"""A table as a LaTeX `tabular` that needs no package."""

import re
import unicodedata
from collections.abc import Sequence

from ..errors import printable
from .notation import NORMS_IN_TEX, escaped
from .table import Cell, Estimate, Table

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_SYMBOLS = {
    **{letter: name.title() if letter.isupper() else name for letter, name in _GREEK.items()},
    "ε": "varepsilon",
    "ϵ": "epsilon",
    "ℓ": "ell",
    "∞": "infty",
    "±": "pm",
    "×": "times",
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "→": "to",
    "·": "cdot",
}
_ESCAPES = {
    **NORMS_IN_TEX,
    **{symbol: f"$\\{command}$" for symbol, command in _SYMBOLS.items()},
    **{character: "\\" + character for character in "&%$#_{}"},
    # These would be read as part of a command that comes before them.
    **{character: "{" + character + "}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
}
_RULE = r"\hline\noalign{\vskip 2pt}"  # Tall letters would touch a plain one.
_SPECIAL = re.compile("|".join(map(re.escape, _ESCAPES)))


def as_latex(table: Table) -> str:
    """Figures are flush right, and their spreads line up beside them. Notes become comments."""
    columns = list(zip(*table.rows, strict=True))
    widths = [2 if any(map(_spread, column)) else 1 for column in columns]
    alignment = "".join(map(_alignment, columns, widths))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", _RULE]
    if table.header:
        lines += [_line(list(map(_heading, table.header, widths))), _RULE]
    lines += [_line(list(map(_cell, row, widths))) for row in table.rows]
    lines += [r"\hline", r"\end{tabular}"]
    lines += [f"% {_escape(printable(note))}" for note in table.notes]
    return "\n".join(lines) + "\n"


def _alignment(column: Sequence[Cell], width: int) -> str:
    if width == 2:
        return r"r@{\,}l"
    return "l" if any(isinstance(cell, str) for cell in column) else "r"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _heading(text: str, width: int) -> str:
    heading = escaped(text, _escape)
    return heading if width == 1 else rf"\multicolumn{{2}}{{c}}{{{heading}}}"


def _cell(cell: Cell, width: int) -> str:
    if cell is None:
        text = "--"
    elif isinstance(cell, Estimate):
        text = _number(cell.value, cell.spec)
        text = rf"\textbf{{{text}}}" if cell.best else text
    else:
        text = escaped(cell if isinstance(cell, str) else f"{cell:,}", _escape)
    return text if width == 1 else f"{text} & {_spread(cell)}"


def _spread(cell: Cell) -> str:
    if isinstance(cell, Estimate) and cell.deviation is not None:
        return rf"{{\scriptsize $\pm$\,{_number(cell.deviation, cell.spec)}}}"
    if isinstance(cell, Estimate) and cell.interval is not None:
        low, high = (_number(end, ".1%") for end in cell.interval)
        return rf"{{\scriptsize ({low}, {high})}}"
    return ""


def _number(value: float, spec: str) -> str:
    """A percentage loses its sign, which the caption is to give."""
    return re.sub("^-", "$-$", format(value, spec).removesuffix("%"))


def _escape(text: str) -> str:
    safe = _SPECIAL.sub(lambda match: _ESCAPES[match.group()], text)
    return re.sub("-(?=-)", "-{}", safe)  # Two hyphens would become a dash.
