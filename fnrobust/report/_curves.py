"""Accuracy by radius, from an evaluation's radii, threat models or minimum radii."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

from .charts import Panel, Series
from .notation import in_levels, radius_label
from .results import Results
from .statistics import wilson_interval

_POINTS = 200
_MOST_LEVELS = 40  # Larger radii under linf, such as 0.2, are written as decimals.
_COVERED = 0.99  # Of the minimum radii. The last few can be far larger than the rest.


def radius_grid(evaluations: Iterable[Results], points: int = _POINTS) -> list[float]:
    """Evenly spaced radii from 0, which cover the minimum radii of those that have them."""
    end = 0.0
    for results in evaluations:
        found = sorted(radius for radius in results.minimum_radii or () if radius)
        if found:
            end = max(end, found[int(_COVERED * len(found))])
    return sorted({end * (i / points) for i in range(points + 1)})


def counts_by_radius(results: Results, grid: Sequence[float]) -> dict[str, dict[float, int]]:
    """For each norm, how many examples stand at each radius. Minimum radii are read at `grid`."""
    if results.minimum_radii is not None:
        of_correct = itertools.compress(results.minimum_radii, results.examples.correct)
        radii = sorted(math.inf if radius is None else radius for radius in of_correct)
        standing = {radius: len(radii) - bisect.bisect(radii, radius) for radius in grid}
        return {results.threat.norm: standing}
    curves: dict[str, dict[float, int]] = {}
    for attacked in results.by_threat:
        threat = attacked.threat
        if threat.eps is None:
            continue
        curve = curves.setdefault(threat.norm, {0.0: results.clean_correct})
        curve[threat.eps] = attacked.robust_correct
        curve.update({point.eps: point.robust_correct for point in results.curve})
    return curves


def accuracy_panel(norm: str, series: Sequence[Series]) -> Panel:
    radii = {radius for each in series for radius in each.x}
    are_levels = all(map(in_levels, radii)) or len(radii) > _POINTS
    in_255ths = norm == "linf" and are_levels and 1 <= 255 * max(radii) < _MOST_LEVELS
    return Panel(series, radius_label(norm), "Accuracy", percent=True, in_255ths=in_255ths)


def accuracy_panels(results: Results) -> list[Panel]:
    """A chart for each norm, with a band for the 95% interval."""
    name = results.title if results.minimum_radii is None else "Minimum radii"
    panels = []
    for norm, curve in counts_by_radius(results, radius_grid([results])).items():
        accuracies = [count / results.n for count in curve.values()]
        intervals = [wilson_interval(count, results.n) for count in curve.values()]
        low, high = zip(*intervals, strict=True)
        series = Series(name, list(curve), accuracies, low, high, colour=1)
        panels.append(accuracy_panel(norm, [series]))
    return panels
