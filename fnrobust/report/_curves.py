"""Accuracy by radius, from a report's radii, threat models or minimum radii."""

import bisect
import math
from collections.abc import Iterable, Sequence

from .charts import Panel, Series
from .document import Document, threats_of
from .statistics import wilson_interval

_POINTS = 200
_SHOWN = 0.99  # Of the minimum radii. The last few can be far larger than the rest.


def grid_for(reports: Iterable[Document], points: int = _POINTS) -> list[float]:
    """Evenly spaced radii that cover the minimum radii of the reports which have them."""
    found = [[r for r in report.get("minimum_radii", ()) if r] for report in reports]
    end = max((sorted(each)[int(_SHOWN * len(each))] for each in found if each), default=0.0)
    return sorted({end * (i / points) for i in range(points + 1)})


def curves_of(report: Document, grid: Sequence[float]) -> dict[str, dict[float, int]]:
    """For each norm, how many examples stand at each radius. Minimum radii are read at `grid`."""
    if "minimum_radii" in report:
        radii = sorted(math.inf if r is None else r for r in report["minimum_radii"])
        return {report["threat"]["norm"]: {r: len(radii) - bisect.bisect(radii, r) for r in grid}}
    curves: dict[str, dict[float, int]] = {}
    for each in threats_of(report):
        if (threat := each["threat"])["eps"] is not None:
            curve = curves.setdefault(threat["norm"], {0.0: report["clean_correct"]})
            curve[threat["eps"]] = each["robust_correct"]
            curve.update({point["eps"]: point["robust_correct"] for point in report["curve"]})
    return curves


def panel_of(norm: str, series: Sequence[Series]) -> Panel:
    return Panel(series, f"Radius ({norm})", "Accuracy", percent=True)


def panels_of(report: Document) -> list[Panel]:
    """A chart for each norm, with a band for the 95% interval."""
    panels, n = [], report["n"]
    name = "Minimum radii" if "minimum_radii" in report else report["title"]
    for norm, curve in curves_of(report, grid_for([report])).items():
        low, high = zip(*(wilson_interval(count, n) for count in curve.values()), strict=True)
        accuracies = [count / n for count in curve.values()]
        panels.append(panel_of(norm, [Series(name, [*curve], accuracies, low, high, colour=1)]))
    return panels
