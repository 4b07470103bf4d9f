"""A comparison of models: its rows and tests, which it prints, saves and displays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ..errors import InputError, choose, reading
from ..files import check_writable, json_text, write_bytes, writing
from ..migrate.report import upgrade_comparison
from ._comparison_tables import full_table, paper_table
from ._curves import accuracy_panel
from .charts import FIGURES, Panel, Series, as_figure
from .differences import Difference
from .latex import as_latex
from .notation import Math
from .record import read_json
from .rows import Row
from .table import Table, as_csv, as_html, as_markdown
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

    def renamed(self, names: Sequence[str]) -> "Comparison":
        """The same comparison, with a new name for each row."""
        if len(names) != len(self.rows) or len(set(names)) < len(names):
            raise InputError(
                f"Give {len(self.rows)} different names, for these rows in turn: "
                f"{'; '.join(row.name for row in self.rows)}."
            )
        new = {row.name: name for row, name in zip(self.rows, names, strict=True)}
        return Comparison(
            [row.model_copy(update={"name": new[row.name]}) for row in self.rows],
            [d.model_copy(update={"a": new[d.a], "b": new[d.b]}) for d in self.differences],
        )

    def save(
        self, path: str | PathLike[str], *, suffix: str | None = None, math: bool = False
    ) -> None:
        """Write everything to .json, the table to .csv, .md or .tex, or curves to a figure.

        Args:
            suffix: Chooses one of these formats, whatever the file is called. A figure is a
                .pdf, .svg or .png file.
            math: In .tex, .md and figures, set what a row's name has between dollar signs as TeX.
        """
        path = Path(path).expanduser()
        shown = self.renamed([Math(row.name) for row in self.rows]) if math else self
        content = choose("kind of table", suffix or path.suffix, FORMATS)(shown)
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
        return as_html(_with_tests(full_table(self.rows), self))

    def _lines(self) -> Iterator[Line]:
        yield from table_lines(full_table(self.rows))
        for difference in self.differences:
            yield Line(f"{difference.b} against {difference.a}:", "bold")
            for finding in _findings(difference):
                yield Line(f"  {finding}")
        for warning in _warnings(self.rows):
            yield Line(warning, "yellow")


def _as_figure(suffix: str, comparison: Comparison) -> bytes:
    return as_figure(_panels(comparison.rows), suffix)


FORMATS: dict[str, Callable[[Comparison], bytes]] = {
    ".json": lambda comparison: _as_json(comparison).encode(),
    ".csv": lambda comparison: as_csv(full_table(comparison.rows)).encode(),
    ".md": lambda comparison: as_markdown(_for_paper(comparison)).encode(),
    ".tex": lambda comparison: as_latex(_for_paper(comparison)).encode(),
    **{suffix: partial(_as_figure, suffix) for suffix in FIGURES},
}


def _as_json(comparison: Comparison) -> str:
    return json_text(comparison.to_dict())


def _for_paper(comparison: Comparison) -> Table:
    return _with_tests(paper_table(comparison.rows), comparison)


def _with_tests(table: Table, comparison: Comparison) -> Table:
    tests = [
        f"{difference.b} against {difference.a}: {'; '.join(_findings(difference))}"
        for difference in comparison.differences
    ]
    return replace(table, notes=[*table.notes, *tests, *_warnings(comparison.rows)])


def _warnings(rows: Sequence[Row]) -> list[str]:
    return [f"Warning: {row.name}: {warning}" for row in rows for warning in row.warnings]


def _findings(difference: Difference) -> Iterator[str]:
    tests = {"clean": difference.clean, "robust": difference.robust, "proved": difference.proved}
    for accuracy, test in tests.items():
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
    elif all(test is None for test in tests.values()):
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
                dash=place,
            )
            lines.setdefault(norm, []).append(series)
    return [accuracy_panel(norm, series) for norm, series in lines.items()]
