"""Line charts, drawn by matplotlib, which is slow to import and so waits for use."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import InputError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")

FIGURES = {".pdf": ("Creator", "CreationDate"), ".svg": ("Creator", "Date", "Format", "Type")}
"""The kinds of figure, each with the metadata that is left out so that the file repeats."""

_MOST_MARKERS = 30
_LEGEND_WIDTH = 60  # In characters.
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in any script that the reader has a font for.
    "svg.hashsalt": "fnrobust",  # The same chart gives the same file.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e2e8f0",
    "font.size": 9,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), "#475569"),
}


class Series(NamedTuple):
    """One line. Points whose y is None or not finite are left out.

    Attributes:
        low: With `high`, the ends of an interval round each point, drawn as a band.
        colour: A position in the palette. By default the series' own.
        steps: Each value holds until the next.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    dashed: bool = False
    colour: int | None = None
    steps: bool = False


class Panel(NamedTuple):
    """Axes with lines and a legend.

    Attributes:
        percent: The values are fractions, shown from 0 to 100%.
    """

    series: Sequence[Series]
    x_label: str
    y_label: str
    percent: bool = False


def line_chart(
    series: Sequence[Series], *, x_label: str, y_label: str, percent: bool = False
) -> str:
    return as_element(Panel(series, x_label, y_label, percent))


def as_element(panel: Panel) -> str:
    """An `<svg>` element, which stands alone or goes into a page."""
    return "<svg" + as_figure([panel], ".svg").decode().partition("<svg")[2]


def as_figure(panels: Sequence[Panel], suffix: str) -> bytes:
    """A .pdf or .svg file with the panels side by side."""
    if not panels:
        raise InputError("There is no curve to draw, as no attack was made at a single radius.")
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file = Figure(figsize=(5.4 * len(panels), 2.6)), io.BytesIO()
        for place, panel in enumerate(panels, 1):
            _fill(figure.add_subplot(1, len(panels), place), panel)
        nothing = dict.fromkeys(FIGURES[suffix])
        figure.savefig(file, format=suffix[1:], bbox_inches="tight", metadata=nothing)
    return file.getvalue()


def _fill(axes: "Axes", panel: Panel) -> None:
    from matplotlib import ticker

    axes.set(xlabel=printable(panel.x_label), ylabel=printable(panel.y_label))
    lines = [_draw(axes, one, i) for i, one in enumerate(panel.series)]
    if panel.percent:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    for axis, values in ((axes.xaxis, "x"), (axes.yaxis, "y"))[: 2 - panel.percent]:
        if all(v is not None and v % 1 == 0 for one in panel.series for v in getattr(one, values)):
            axis.set_major_locator(
                ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
            )
            axis.set_major_formatter("{x:,.0f}")
    if names := [printable(one.name) for one in panel.series]:
        columns = max(_LEGEND_WIDTH // (max(map(len, names)) + 6), 1)
        legend = axes.legend(
            lines, ["-"] * len(names), loc="lower left", bbox_to_anchor=(0, 1), ncols=columns
        )
        # Set afterwards, since a legend leaves out a name that begins with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)


def _draw(axes: "Axes", one: Series, number: int) -> Any:
    x, y = np.array(one.x, float), np.array(one.y, float)
    shown = [i for i in np.argsort(x) if np.isfinite(y[i])]
    colour = COLOURS[(number if one.colour is None else one.colour) % len(COLOURS)]
    if one.low is not None and one.high is not None:
        low, high = (np.array(end, float)[shown] for end in (one.low, one.high))
        axes.fill_between(x[shown], low, high, color=colour, alpha=0.16, linewidth=0)
    marker = "o" if len(shown) <= _MOST_MARKERS else ""
    return axes.plot(
        x[shown],
        y[shown],
        marker + ("--" if one.dashed else "-"),
        color=colour,
        drawstyle="steps-post" if one.steps else "default",
        markersize=4,
        clip_on=False,
    )[0]
