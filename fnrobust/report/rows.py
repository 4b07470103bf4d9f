"""The rows of a comparison. Each sums up one report, or one for each seed of a setting."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..evaluation.result import THEN
from ._curves import curves_of, grid_for
from .differences import alike, identity_of
from .document import Document, has_clean_images, threat_name, threats_of
from .statistics import mean_interval

CLEAN, UNION, MEDIAN, CORRUPTIONS = "Clean", "Union", "Median radius", "Corruptions"


def rows_of(groups: Mapping[str, Sequence[Document]]) -> list[dict[str, Any]]:
    every = [report for reports in groups.values() for report in reports]
    # A radius has one column, however each report wrote it.
    names = {identity_of(t["threat"]): threat_name(t) for r in every[::-1] for t in threats_of(r)}
    grid = grid_for(every)
    return [
        {**_row(name, alike(reports)), "warnings": _warnings(reports)}
        | {"columns": _columns(reports, names), "curves": _curves(reports, grid)}
        for name, reports in groups.items()
    ]


def _row(name: str, reports: Sequence[Document]) -> dict[str, Any]:
    """Without an attack, the robust figures are None."""
    first, attacked = reports[0], bool(threats_of(reports[0]))
    row: dict[str, Any] = {"name": name, "runs": len(reports), "n": first["n"]}
    row["attack"] = first["title"] + f", {threat_name(first)}" * attacked
    for kind in ("clean", "robust"):
        cell = _accuracy([(report, report, kind) for report in reports])
        known = attacked or kind == "clean"
        row[f"{kind}_accuracy"] = cell["mean"] if known else None
        row[f"{kind}_interval"] = cell["interval"] if known else None
    return {**row, "title": first["title"]}


def _asked(figures: Document) -> str:
    """The title without the attacks that were added for this model."""
    title: str = figures["title"]
    return title.partition(THEN)[0]


def _warnings(reports: Sequence[Document]) -> list[str]:
    return list(dict.fromkeys(text for report in reports for text in report["warnings"]))


def _columns(reports: Sequence[Document], names: Mapping[Any, str]) -> dict[str, Any]:
    found: dict[str, list[tuple[Document, Document, str]]] = {}
    titles: dict[str, str] = {}

    def add(name: str, report: Document, figures: Document) -> None:
        if titles.setdefault(name, _asked(figures)) != _asked(figures):  # Not to be averaged.
            name = f"{name}, {_asked(figures)}"
        found.setdefault(name, []).append((report, figures, "robust"))

    found[CLEAN] = [(r, r, "clean") for r in alike(reports) if has_clean_images(r)]
    for report in reports:
        for figures in threats_of(report):
            add(names[identity_of(figures["threat"])], report, figures)
    for report in (report for report in reports if "threats" in report):
        members = {names[identity_of(each["threat"])] for each in report["threats"]}
        add(UNION if members == set(names.values()) else threat_name(report), report, report)
    columns = {name: _accuracy(cells) for name, cells in found.items() if cells}
    medians = [(r, r["median_radius"]) for r in reports if "median_radius" in r]
    if medians and all(median is not None for _, median in medians):
        columns[MEDIAN] = _summary(medians)
    if means := [(r, r["corruptions"]["mean_accuracy"]) for r in reports if "corruptions" in r]:
        columns[CORRUPTIONS] = _summary(means)
    return columns


def _accuracy(cells: Sequence[tuple[Document, Document, str]]) -> dict[str, Any]:
    """The interval is over the images, or for several runs over those."""
    cell = _summary([(report, figures[f"{kind}_accuracy"]) for report, figures, kind in cells])
    mean, half = mean_interval(cell["values"])
    own = cells[0][1][f"{cells[0][2]}_interval"]
    return {**cell, "interval": own if half is None else [max(mean - half, 0), min(mean + half, 1)]}


def _summary(pairs: Sequence[tuple[Document, float]]) -> dict[str, Any]:
    runs = [report["model"]["weights"] for report, _ in pairs]
    return {**_spread([value for _, value in pairs]), "interval": None, "runs": runs}


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "deviation": deviation, "values": values}


def _curves(reports: Sequence[Document], grid: Sequence[float]) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, dict[float, list[float]]] = {}
    titles: dict[str, str] = {}
    for report in reports:
        for norm, counts in curves_of(report, grid).items():
            if titles.setdefault(norm, _asked(report)) == _asked(report):
                for radius, count in counts.items():
                    found.setdefault(norm, {}).setdefault(radius, []).append(count / report["n"])
    return {
        norm: [{"eps": radius, **_spread(curve[radius])} for radius in sorted(curve)]
        for norm, curve in found.items()
    }
