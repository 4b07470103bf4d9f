"""The rows of a comparison as a table: in full, or as a paper has it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ..words import counted
from .notation import with_symbols
from .results import THEN
from .rows import PROVED, Column, ColumnKind, Row
from .table import Cell, Estimate, Table

_RADIUS_DIGITS = 4
_SHORT_HEADINGS = {"threat": "Robust", "proved": "Proved"}


def full_table(rows: Sequence[Row]) -> Table:
    """Every figure, under the names that the flags use."""
    kinds = _kinds(rows)
    if not {"threat", "proved"} & set(kinds.values()):
        kinds = _in_order(kinds | {"Robust": "threat"})  # It shows that no attack was made.

    # A single threat model is named beside the attack. Several each head a column.
    threats = {name.removeprefix(PROVED) for name in kinds if kinds[name] in _SHORT_HEADINGS}
    one_threat = len(threats) == 1
    headings = [_SHORT_HEADINGS.get(kinds[name], name) if one_threat else name for name in kinds]
    cells: list[list[Cell]] = []
    for row in rows:
        attack = row.attack if one_threat else row.title
        figures = [_estimate(row.columns.get(name)) for name in kinds]
        cells.append([row.name, row.runs, row.n, attack, *figures])
    return Table(
        ["Model", "Runs", "Images", _method_heading(rows), *headings], cells, _legend(rows)
    )


def paper_table(rows: Sequence[Row]) -> Table:
    """Threat models have their symbols, and the best figures are marked.

    What all the rows have in common is no column. It is in the first note, for a caption.
    """
    first, method = rows[0], _method_heading(rows)
    settings: dict[str, tuple[list[Cell], str]] = {
        method: ([row.title for row in rows], f"{method}: {first.title}."),
        "Images": ([row.n for row in rows], f"Each run is tested on {counted(first.n, 'image')}."),
        "Runs": ([row.runs for row in rows], f"Each row has {counted(first.runs, 'run')}."),
    }
    columns: list[tuple[str, Sequence[Cell]]] = [("Model", [row.name for row in rows])]
    caption = ["Accuracies are in percent."]
    for heading, (cells, sentence) in settings.items():
        if len(set(cells)) > 1:
            columns.append((heading, cells))
        else:
            caption.append(sentence)
    for name, kind in _kinds(rows).items():
        heading = with_symbols(name) if kind in ("threat", "proved") else name
        columns.append((heading, _figures(rows, name, kind)))
    header, by_column = zip(*columns, strict=True)
    return Table(header, list(zip(*by_column, strict=True)), [" ".join(caption), *_legend(rows)])


def _method_heading(rows: Sequence[Row]) -> str:
    return "Method" if "proved" in _kinds(rows).values() else "Attack"


def _figures(rows: Sequence[Row], name: str, kind: ColumnKind) -> list[Cell]:
    figures = [_estimate(row.columns.get(name)) for row in rows]
    found = [figure for figure in figures if figure is not None]
    highest, spec = max(figure.value for figure in found), found[0].spec
    if kind == "radius" and highest > 0:  # The same decimals in every row, so that they line up.
        spec = f".{max(_RADIUS_DIGITS - 1 - math.floor(math.log10(highest)), 0)}f"

    comparable = _are_comparable([row for row in rows if name in row.columns], kind)
    shown = [format(figure.value, spec) for figure in found]
    best = format(highest, spec) if comparable and len(set(shown)) > 1 else None
    return [
        figure and replace(figure, spec=spec, best=format(figure.value, spec) == best)
        for figure in figures
    ]


def _are_comparable(rows: Sequence[Row], kind: ColumnKind) -> bool:
    """Whether the highest figure is the best. A weaker attack or other images must not win."""
    if kind == "measurement" or len({row.n for row in rows}) > 1:
        return False
    suites = {row.title.partition(THEN)[0] for row in rows}
    return kind in ("clean", "corruptions") or len(suites) == 1


def _kinds(rows: Sequence[Row]) -> dict[str, ColumnKind]:
    return _in_order({name: column.kind for row in rows for name, column in row.columns.items()})


def _in_order(kinds: dict[str, ColumnKind]) -> dict[str, ColumnKind]:
    return dict(sorted(kinds.items(), key=lambda item: get_args(ColumnKind).index(item[1])))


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
