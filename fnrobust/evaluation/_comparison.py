"""The table of a comparison, which prints, saves and displays itself."""

import copy
import json
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from .._support.errors import choose, reading
from .._support.files import check_writable, write_text, writing
from ._document import read_json
from ._tables import Estimate, Table, as_csv, as_html, as_latex, as_markdown
from ._text import Line, Printed, columns

FORMAT_VERSION = 1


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
            str(comparison)  # This reads every field.
        return comparison

    def save(self, path: str | PathLike[str]) -> None:
        """Write everything to a .json file, or the table to .csv, .md or .tex."""
        path = Path(path).expanduser()
        text = choose("kind of table", path.suffix, FORMS)(self)
        check_writable(path)
        with writing(path):
            write_text(path, text)

    def to_dict(self) -> dict[str, Any]:
        """The JSON comparison as plain values."""
        parts = {"rows": self.rows, "differences": self.differences}
        return {"format_version": FORMAT_VERSION, **copy.deepcopy(parts)}

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(repr(row['name']) for row in self.rows)}>"

    def _repr_html_(self) -> str:
        return as_html(self._table())

    def _table(self) -> Table:
        facts = {"Model": "name", "Runs": "runs", "Images": "n", "Attack": "attack"}
        cells = {title: [row[key] for row in self.rows] for title, key in facts.items()}
        for kind in ("clean", "robust"):
            cells[kind.title()] = [_estimate(row, kind) for row in self.rows]
        notes = ["The intervals are at 95%: over the runs of a row that has several, else images."]
        for each in self.differences:
            notes += [f"{each['b']} against {each['a']}: {'; '.join(_findings(each))}"]
        return Table(cells, [*notes, *self._warnings()])

    def _warnings(self) -> list[str]:
        return [f"Warning: {row['name']}: {text}" for row in self.rows for text in row["warnings"]]

    def _lines(self) -> Iterator[Line]:
        header, *rows = self._table().rows()
        yield from columns([*header[:-2], *(f"{h} (95% interval)" for h in header[-2:])], rows)
        for each in self.differences:
            yield Line(f"{each['b']} against {each['a']}:", "bold")
            yield from (Line(f"  {finding}") for finding in _findings(each))
        yield from (Line(text, "yellow") for text in self._warnings())


def _estimate(row: dict[str, Any], kind: str) -> Estimate | None:
    value = row[f"{kind}_accuracy"]
    return None if value is None else Estimate(value, *row[f"{kind}_interval"])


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


FORMS: dict[str, Callable[[Comparison], str]] = {
    ".json": lambda table: json.dumps(table.to_dict(), indent=1, ensure_ascii=False) + "\n",
    ".csv": lambda table: as_csv(table._table()),
    ".md": lambda table: as_markdown(table._table()),
    ".tex": lambda table: as_latex(table._table()),
}
