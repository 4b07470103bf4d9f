"""A line chart as SVG text, which stands alone as a file or goes into a page."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import NamedTuple

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")

_WIDTH, _PLOT_HEIGHT = 520, 220
_LEFT, _RIGHT, _BOTTOM = 58, 22, 44
_LINE, _CHARACTER = 18, 6.6
_MOST_MARKERS = 30

Scale = Callable[[float], float]


class Series(NamedTuple):
    """One line. Points whose y is None or not finite are left out.

    Attributes:
        low: With `high`, the ends of an interval round each point, drawn as a band.
        colour: A position in the palette. By default the series' own.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    dashed: bool = False
    colour: int | None = None


def line_chart(
    series: Sequence[Series],
    *,
    x_label: str,
    y_label: str,
    percent: bool = False,
    x_ticks: Mapping[float, str] | None = None,
) -> str:
    """An `<svg>` element with axes and a legend. All text is escaped.

    Args:
        percent: The values are fractions, shown from 0 to 100%.
        x_ticks: The places to mark, with their labels. By default round numbers.
    """
    lines = [_points(one) for one in series]
    xs = [point[0] for points in lines for point in points] or [0.0]
    ys = [y for points in lines for point in points for y in point[1:]] or [0.0]
    y_marks = [0, 0.25, 0.5, 0.75, 1] if percent else _round_numbers(min(ys), max(ys))
    if x_ticks is None:
        whole = all(x == int(x) for x in xs)
        marks = _round_numbers(min(xs), max(xs))
        x_ticks = {x: f"{x:g}" for x in marks if min(xs) <= x <= max(xs) and not (whole and x % 1)}
    colours = [COLOURS[(i if s.colour is None else s.colour) % 8] for i, s in enumerate(series)]
    parts, top = _legend(series, colours)
    bottom = top + _PLOT_HEIGHT
    across = _scale(min(xs), max(xs), _LEFT, _WIDTH - _RIGHT)
    up = _scale(y_marks[0], y_marks[-1], bottom, top)
    for y in y_marks:
        parts.append(f'<path d="M{_LEFT} {up(y):.1f}H{_WIDTH - _RIGHT}" stroke="#e2e8f0"/>')
        parts.append(_text(_LEFT - 8, up(y) + 4, f"{y:.0%}" if percent else f"{y:g}", "end"))
    clear = -math.inf
    for x, label in sorted(x_ticks.items()):
        half = len(label) * _CHARACTER / 2
        if across(x) - half > clear:  # A label that would overlap the last is left out.
            parts.append(_text(across(x), bottom + 18, label))
            clear = across(x) + half + 4
    parts.append(_text((_LEFT + _WIDTH - _RIGHT) / 2, bottom + 38, x_label))
    parts.append(f'<g transform="rotate(-90)">{_text(-(top + bottom) / 2, 12, y_label)}</g>')
    for one, points, colour in zip(series, lines, colours, strict=True):
        parts += _line(one, points, colour, across, up)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + _BOTTOM}" '
        f'role="img" aria-label="{escape(f"{y_label} by {x_label}")}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#475569">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _points(one: Series) -> list[tuple[float, float, float, float]]:
    """x, y and the two ends of the interval, from left to right."""
    points = []
    for i, (x, y) in enumerate(zip(one.x, one.y, strict=True)):
        if y is not None and math.isfinite(y):
            ends = (y if end is None or not math.isfinite(end[i]) else end[i] for end in one[3:5])
            points.append((x, y, next(ends), next(ends)))
    return sorted(points)


def _line(
    one: Series, points: Sequence[tuple[float, ...]], colour: str, across: Scale, up: Scale
) -> list[str]:
    def path(column: int, order: int = 1) -> str:
        return " ".join(f"{across(p[0]):.1f},{up(p[column]):.1f}" for p in points[::order])

    parts = []
    if one.low is not None and one.high is not None:
        band = f"{path(2)} {path(3, -1)}"
        parts.append(f'<polygon points="{band}" fill="{colour}" stroke="{colour}" opacity=".16"/>')
    parts.append(f'<polyline points="{path(1)}" fill="none" {_stroke(one, colour)}/>')
    for x, y, *_ in points if len(points) <= _MOST_MARKERS else ():
        parts.append(
            f'<circle cx="{across(x):.1f}" cy="{up(y):.1f}" r="3" fill="{colour}">'
            f"<title>{escape(one.name)}: {y:.4g} at {x:.4g}</title></circle>"
        )
    return parts


def _legend(series: Sequence[Series], colours: Sequence[str]) -> tuple[list[str], int]:
    """The legend's elements, and the height that they take."""
    parts, x, y = [], float(_LEFT), 10
    for one, colour in zip(series, colours, strict=True):
        width = 36 + len(one.name) * _CHARACTER
        if x > _LEFT and x + width > _WIDTH:
            x, y = _LEFT, y + _LINE
        parts.append(f'<path d="M{x:.1f} {y}h18" {_stroke(one, colour)}/>')
        parts.append(_text(x + 23, y + 4, one.name, "start"))
        x += width
    return parts, y + _LINE


def _stroke(one: Series, colour: str) -> str:
    return f'stroke="{colour}" stroke-width="2"' + (' stroke-dasharray="5 3"' if one.dashed else "")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    if low == high:
        return lambda _: (start + end) / 2
    return lambda value: start + (min(max(value, low), high) - low) / (high - low) * (end - start)


def _round_numbers(low: float, high: float) -> list[float]:
    """About five evenly spaced round numbers that enclose a range."""
    rough = ((high - low) or abs(high) or 1) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    return [float(f"{i * step:.12g}") for i in steps]
