"""The table of a comparison, which prints, saves and displays itself."""

import copy
import json
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from ..errors import choose, reading
from ..files import check_writable, write_bytes, writing
from ._curves import panel_of
from ._tables import Estimate, Table, as_csv, as_html, as_latex, as_markdown
from .charts import COLOURS, Panel, Series, as_figure
from .document import read_json
from .rows import CLEAN, CORRUPTIONS, MEDIAN, UNION
from .text import Line, Printed, columns

FORMAT_VERSION = 1

_PLACES = {CLEAN: -1, UNION: 1, MEDIAN: 2, CORRUPTIONS: 3}  # The threat models come at 0.
_ROBUST = "Robust"  # The column of the only threat model, which the column of attacks names.


class Comparison(Printed):
    """What `fnrobust.compare` found. `print` gives what the command prints.

    Attributes:
        rows: A dictionary of figures for each model, or for each setting of a sweep.
        differences: A dictionary for each pair of rows that was tested.
    """

    def __init__(self, rows: list[dict[str, Any]], differences: list[dict[str, Any]]) -> None:
        self.rows, self.differences = rows, differences

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Comparison":
        """Read a comparison that was saved as JSON."""
        with reading(path, "a comparison of fnrobust"):
            document = read_json(Path(path).expanduser(), FORMAT_VERSION)
            comparison = cls(document["rows"], document["differences"])
            str(comparison), comparison._panels()  # These read every field.
        return comparison

    def save(self, path: str | PathLike[str]) -> None:
        """Write everything to .json, the table to .csv, .md or .tex, or curves to .pdf or .svg."""
        path = Path(path).expanduser()
        content = choose("kind of table", path.suffix, FORMS)(self)
        check_writable(path)
        with writing(path):
            write_bytes(path, content)

    def to_dict(self) -> dict[str, Any]:
        """The JSON comparison as plain values."""
        parts = {"rows": self.rows, "differences": self.differences}
        return {"format_version": FORMAT_VERSION, **copy.deepcopy(parts)}

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(repr(row['name']) for row in self.rows)}>"

    def _repr_html_(self) -> str:
        return as_html(self._table())

    def _table(self) -> Table:
        figures = [_figures(row) for row in self.rows]
        names = [*dict.fromkeys(name for row in figures for name in row)]
        if not (threats := [name for name in names if name not in _PLACES]):
            names.append(_ROBUST)
        attacks = [
            row["attack"] if len(threats) < 2 else row.get("title", row["attack"])
            for row in self.rows
        ]
        facts = {"Model": "name", "Runs": "runs", "Images": "n"}
        cells = {title: [row[key] for row in self.rows] for title, key in facts.items()}
        cells["Attack"] = attacks
        for name in sorted(names, key=lambda name: _PLACES.get(name, 0)):
            cells[_ROBUST if [name] == threats else name] = [row.get(name) for row in figures]
        notes = self._legend(figures)
        for each in self.differences:
            notes += [f"{each['b']} against {each['a']}: {'; '.join(_findings(each))}"]
        return Table(cells, [*notes, *self._warnings()])

    @staticmethod
    def _legend(figures: list[dict[str, Estimate | None]]) -> list[str]:
        cells = [cell for row in figures for cell in row.values() if cell]
        notes = {
            "A figure with ± is the mean and the standard deviation over the runs of its row.": any(
                cell.deviation is not None for cell in cells
            ),
            "A range is a 95% interval: over the images, or else over the runs of its row.": any(
                cell.deviation is None and cell.low is not None for cell in cells
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def _panels(self) -> list[Panel]:
        """A chart for each norm, with a line for each row and a band of one deviation."""
        found: dict[str, list[Series]] = {}
        for place, row in enumerate(self.rows):
            for norm, points in row.get("curves", {}).items():
                radii, means = ([point[key] for point in points] for key in ("eps", "mean"))
                low, high = (
                    [point["mean"] + sign * (point["deviation"] or 0) for point in points]
                    for sign in (-1, 1)
                )
                dashed = place // len(COLOURS) % 2 == 1
                series = Series(row["name"], radii, means, low, high, dashed, place)
                found.setdefault(norm, []).append(series)
        return [panel_of(norm, series) for norm, series in found.items()]

    def _warnings(self) -> list[str]:
        return [f"Warning: {row['name']}: {text}" for row in self.rows for text in row["warnings"]]

    def _lines(self) -> Iterator[Line]:
        header, *rows = self._table().rows()
        yield from columns(header, rows)
        yield from map(Line, self._legend([_figures(row) for row in self.rows]))
        for each in self.differences:
            yield Line(f"{each['b']} against {each['a']}:", "bold")
            yield from (Line(f"  {finding}") for finding in _findings(each))
        yield from (Line(text, "yellow") for text in self._warnings())


def _figures(row: dict[str, Any]) -> dict[str, Estimate | None]:
    """A row's cells by their columns. Rows of version 0.1 have only two figures."""
    figures: dict[str, Estimate | None] = {}
    for name, cell in row.get("columns", {}).items():
        low, high = cell["interval"] or (None, None)
        figures[name] = Estimate(cell["mean"], low, high, cell["deviation"], name != MEDIAN)
    for name in () if "columns" in row else (CLEAN, _ROBUST):
        value, ends = (row[f"{name.lower()}_{part}"] for part in ("accuracy", "interval"))
        figures[name] = None if value is None else Estimate(value, *ends)
    return figures


def _findings(difference: dict[str, Any]) -> Iterator[str]:
    for kind in ("clean", "robust"):
        if test := difference.get(kind):
            verdict = "significant" if test["significant"] else "not significant"
            yield (
                f"{kind} {100 * test['difference']:+.2f} points, {verdict} "
                f"({test['test']}, adjusted p = {test['p']:.3g})"
            )
    if (same := difference.get("same_predictions")) is not None:
        entropy = difference.get("soft_cross_entropy")
        more = "" if entropy is None else f"; soft cross-entropy {entropy:.4f}"
        yield f"agreement: the same class for {same:.2%} of images{more}"
    if note := difference.get("note"):
        yield note
    elif not difference.keys() & {"clean", "robust"}:
        yield "A test over seeds needs two runs in each row, and some spread among them."


def _as_json(table: Comparison) -> str:
    return json.dumps(table.to_dict(), indent=1, ensure_ascii=False) + "\n"


FORMS: dict[str, Callable[[Comparison], bytes]] = {
    ".json": lambda table: _as_json(table).encode(),
    ".csv": lambda table: as_csv(table._table()).encode(),
    ".md": lambda table: as_markdown(table._table()).encode(),
    ".tex": lambda table: as_latex(table._table()).encode(),
    ".pdf": lambda table: as_figure(table._panels(), ".pdf"),
    ".svg": lambda table: as_figure(table._panels(), ".svg"),
}
