"""Line charts, drawn by matplotlib, which is slow to import and so waits for use."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._support.errors import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")

_MOST_MARKERS = 30
_LEGEND_WIDTH = 60  # In characters.
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in any script that the reader has a font for.
    "svg.hashsalt": "fnrobust",  # The same chart gives the same file.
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
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    dashed: bool = False
    colour: int | None = None


def line_chart(
    series: Sequence[Series], *, x_label: str, y_label: str, percent: bool = False
) -> str:
    """An `<svg>` element with axes and a legend, which stands alone or goes into a page.

    Args:
        percent: The values are fractions, shown from 0 to 100%.
    """
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5.4, 2.6))
        axes = figure.add_subplot(xlabel=printable(x_label), ylabel=printable(y_label))
        lines = [_draw(axes, one, i) for i, one in enumerate(series)]
        if percent:
            axes.set_ylim(0, 1)
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        if all(x == int(x) for one in series for x in one.x):
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        if names := [printable(one.name) for one in series]:
            columns = max(_LEGEND_WIDTH // (max(map(len, names)) + 6), 1)
            legend = axes.legend(
                lines, ["-"] * len(names), loc="lower left", bbox_to_anchor=(0, 1), ncols=columns
            )
            # Set afterwards, since a legend leaves out a name that begins with an underscore.
            for text, name in zip(legend.get_texts(), names, strict=True):
                text.set_text(name)
        file = io.StringIO()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", bbox_inches="tight", metadata=nothing)
    return "<svg" + file.getvalue().partition("<svg")[2]


def _draw(axes: "Axes", one: Series, number: int) -> Any:
    x, y = np.array(one.x, float), np.array(one.y, float)
    shown = [i for i in np.argsort(x) if np.isfinite(y[i])]
    colour = COLOURS[(number if one.colour is None else one.colour) % len(COLOURS)]
    if one.low is not None and one.high is not None:
        low, high = (np.array(end, float)[shown] for end in (one.low, one.high))
        axes.fill_between(x[shown], low, high, color=colour, alpha=0.16)
    marker = "o" if len(shown) <= _MOST_MARKERS else ""
    return axes.plot(
        x[shown],
        y[shown],
        marker + ("--" if one.dashed else "-"),
        color=colour,
        markersize=4,
        clip_on=False,
    )[0]
