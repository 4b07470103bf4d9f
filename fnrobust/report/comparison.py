"""A comparison of models: its rows and tests, which it prints, saves and displays."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from ..errors import choose, reading
from ..files import check_writable, write_bytes, writing
from ..migrate.report import upgrade_comparison
from ._curves import accuracy_panel
from .charts import COLOURS, Panel, Series, as_figure
from .differences import Difference
from .record import read_json
from .rows import Column, ColumnKind, Row
from .table import Cell, Estimate, Table, as_csv, as_html, as_latex, as_markdown
from .text import Line, Printed, table_lines

FORMAT_VERSION = 1


class Comparison(Printed):
    """What `fnrobust.compare` found. `print` gives what the command prints.

    Attributes:
        rows: The figures of each model, or of each setting of a sweep.
        differences: The tests of each pair of rows. These and the rows have the fields of the
            JSON, as attributes and as keys.
    """

    def __init__(self, rows: Sequence[Row], differences: Sequence[Difference]) -> None:
        self.rows = [Row.model_validate(row) for row in rows]
        self.differences = [Difference.model_validate(each) for each in differences]

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Comparison":
        """Read a comparison that was saved as JSON."""
        with reading(path, "a comparison of fnrobust"):
            stored = upgrade_comparison(read_json(Path(path).expanduser(), FORMAT_VERSION))
            return cls(stored["rows"], stored["differences"])

    def save(self, path: str | PathLike[str], *, suffix: str | None = None) -> None:
        """Write everything to .json, the table to .csv, .md or .tex, or curves to .pdf or .svg.

        `suffix` chooses one of these formats, whatever the file is called.
        """
        path = Path(path).expanduser()
        content = choose("kind of table", suffix or path.suffix, FORMATS)(self)
        check_writable(path)
        with writing(path):
            write_bytes(path, content)

    def to_dict(self) -> dict[str, Any]:
        """The JSON comparison as plain values."""
        return {
            "format_version": FORMAT_VERSION,
            "rows": [row.to_dict() for row in self.rows],
            "differences": [difference.to_dict() for difference in self.differences],
        }

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(repr(row.name) for row in self.rows)}>"

    def _repr_html_(self) -> str:
        return as_html(_table_with_tests(self))

    def _lines(self) -> Iterator[Line]:
        yield from table_lines(_table(self.rows))
        for difference in self.differences:
            yield Line(f"{difference.b} against {difference.a}:", "bold")
            for finding in _findings(difference):
                yield Line(f"  {finding}")
        for warning in _warnings(self.rows):
            yield Line(warning, "yellow")


FORMATS: dict[str, Callable[[Comparison], bytes]] = {
    ".json": lambda comparison: _as_json(comparison).encode(),
    ".csv": lambda comparison: as_csv(_table(comparison.rows)).encode(),
    ".md": lambda comparison: as_markdown(_table_with_tests(comparison)).encode(),
    ".tex": lambda comparison: as_latex(_table_with_tests(comparison)).encode(),
    ".pdf": lambda comparison: as_figure(_panels(comparison.rows), ".pdf"),
    ".svg": lambda comparison: as_figure(_panels(comparison.rows), ".svg"),
}


def _as_json(comparison: Comparison) -> str:
    return json.dumps(comparison.to_dict(), indent=1, ensure_ascii=False) + "\n"


def _table(rows: Sequence[Row]) -> Table:
    """The figures, with notes on how to read them."""
    kinds = {name: column.kind for row in rows for name, column in row.columns.items()}
    if "threat" not in kinds.values():
        kinds["Robust"] = "threat"  # An empty column shows that no attack was made.
    names = sorted(kinds, key=lambda name: get_args(ColumnKind).index(kinds[name]))

    # A single threat model is named beside the attack. Several each head a column.
    one_threat = list(kinds.values()).count("threat") == 1
    headings = ["Robust" if one_threat and kinds[name] == "threat" else name for name in names]
    cells: list[list[Cell]] = []
    for row in rows:
        attack = row.attack if one_threat else row.title
        figures = [_estimate(row.columns.get(name)) for name in names]
        cells.append([row.name, row.runs, row.n, attack, *figures])
    return Table(["Model", "Runs", "Images", "Attack", *headings], cells, _legend(rows))


def _table_with_tests(comparison: Comparison) -> Table:
    table = _table(comparison.rows)
    tests = [
        f"{difference.b} against {difference.a}: {'; '.join(_findings(difference))}"
        for difference in comparison.differences
    ]
    return replace(table, notes=[*table.notes, *tests, *_warnings(comparison.rows)])


def _estimate(column: Column | None) -> Estimate | None:
    if column is None:
        return None
    spec = ".4g" if column.kind in ("radius", "measurement") else ".2%"
    return Estimate(column.mean, column.interval, column.deviation, spec)


def _legend(rows: Sequence[Row]) -> list[str]:
    columns = [column for row in rows for column in row.columns.values()]
    notes = []
    if any(column.deviation is not None for column in columns):
        notes.append(
            "A figure with ± is the mean and the standard deviation over the runs of its row."
        )
    if any(column.deviation is None and column.interval for column in columns):
        notes.append(
            "A range is a 95% interval: over the images, or else over the runs of its row."
        )
    return notes


def _warnings(rows: Sequence[Row]) -> list[str]:
    return [f"Warning: {row.name}: {warning}" for row in rows for warning in row.warnings]


def _findings(difference: Difference) -> Iterator[str]:
    for accuracy, test in (("clean", difference.clean), ("robust", difference.robust)):
        if test is not None:
            verdict = "significant" if test.significant else "not significant"
            yield (
                f"{accuracy} {100 * test.difference:+.2f} points, {verdict} "
                f"({test.test}, adjusted p = {test.p:.3g})"
            )
    if difference.same_predictions is not None:
        agreement = f"agreement: the same class for {difference.same_predictions:.2%} of images"
        if difference.soft_cross_entropy is not None:
            agreement += f"; soft cross-entropy {difference.soft_cross_entropy:.4f}"
        yield agreement
    if difference.note is not None:
        yield difference.note
    elif difference.clean is None and difference.robust is None:
        yield "A test over seeds needs two runs in each row, and some spread among them."


def _panels(rows: Sequence[Row]) -> list[Panel]:
    """A chart for each norm, with a line for each row and a band of one deviation."""
    lines: dict[str, list[Series]] = {}
    for place, row in enumerate(rows):
        for norm, points in row.curves.items():
            series = Series(
                row.name,
                x=[point.eps for point in points],
                y=[point.mean for point in points],
                low=[point.mean - (point.deviation or 0) for point in points],
                high=[point.mean + (point.deviation or 0) for point in points],
                colour=place,
                dashed=(place // len(COLOURS)) % 2 == 1,  # Once the colours repeat.
            )
            lines.setdefault(norm, []).append(series)
    return [accuracy_panel(norm, series) for norm, series in lines.items()]
