"""Line charts, drawn by matplotlib, which is slow to import and so is imported on first use."""

import io
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import InputError
from .notation import Math, escaped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.lines import Line2D

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")

# Lines differ in more than their colour, so that they can be told apart in grey.
_MARKERS = "os^DvPX*"
_DASHES: Any = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (8, 2)))

FIGURES = {
    ".pdf": ("Creator", "CreationDate"),
    ".svg": ("Creator", "Date", "Format", "Type"),
    ".png": ("Software",),
}
"""The kinds of figure, each with the metadata that is left out so that the file repeats."""

_MOST_MARKERS = 30
_FEW_MARKERS = 8  # Of a line with more points.
_LEGEND_WIDTH = 60  # In characters.
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, in any script that the reader has a font for.
    "svg.hashsalt": "fnrobust",  # The same chart gives the same file.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 300,
    "legend.handlelength": 3.5,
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
        dash: A position among the patterns, of which 0 is solid. By default the series' own.
        colour: A position in the palette and among the markers. By default the series' own.
        steps: Each value holds until the next.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    dash: int | None = None
    colour: int | None = None
    steps: bool = False


class Panel(NamedTuple):
    """Axes with lines and a legend.

    Attributes:
        percent: The values are fractions, shown from 0 to 100%.
        in_255ths: The x values are radii, shown as 8/255 is.
    """

    series: Sequence[Series]
    x_label: str
    y_label: str
    percent: bool = False
    in_255ths: bool = False


def as_element(panel: Panel) -> str:
    """An `<svg>` element, which stands alone or goes into a page."""
    return "<svg" + as_figure([panel], ".svg").decode().partition("<svg")[2]


def as_figure(panels: Sequence[Panel], suffix: str) -> bytes:
    """A .pdf, .svg or .png file with the panels side by side."""
    if not panels:
        raise InputError("There is no curve to draw, as no attack was made at a single radius.")
    for panel in panels:
        for series in panel.series:
            if isinstance(series.name, Math):
                check_formulas(series.name)
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5.4 * len(panels), 2.6))
        for place, panel in enumerate(panels, 1):
            _fill(figure.add_subplot(1, len(panels), place), panel)
        file = io.BytesIO()
        left_out = dict.fromkeys(FIGURES[suffix], None)
        figure.savefig(file, format=suffix[1:], bbox_inches="tight", metadata=left_out)
    return file.getvalue()


def check_formulas(name: Math) -> None:
    """Refuse a name that a figure could not show. Matplotlib knows only a part of TeX."""
    from matplotlib.mathtext import MathTextParser

    try:
        MathTextParser("path").parse(_label(name))
    except ValueError as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(f"A figure cannot show the formula in {name}: {reason}") from error


def _label(text: str) -> str:
    """Matplotlib reads formulas between dollar signs, unless those are escaped."""
    return escaped(text, lambda plain: plain.replace("$", r"\$"))


def _fill(axes: "Axes", panel: Panel) -> None:
    from matplotlib import ticker

    axes.set(xlabel=_label(panel.x_label), ylabel=_label(panel.y_label))
    lines = [_draw(axes, series, place) for place, series in enumerate(panel.series)]
    xs = [x for series in panel.series for x in series.x]
    if panel.in_255ths:
        most = int(255 * max(xs) + 1e-3)
        levels = range(0, most + 1, 2 ** (most // 8).bit_length())
        axes.set_xticks([n / 255 for n in levels], [f"{n}/255" if n else "0" for n in levels])
    else:
        _tick_whole_numbers(axes.xaxis, xs)
    if panel.percent:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    else:
        _tick_whole_numbers(axes.yaxis, [y for series in panel.series for y in series.y])
    if lines:
        _add_legend(axes, lines, [_label(series.name) for series in panel.series])


def _tick_whole_numbers(axis: "Axis", values: Iterable[float | None]) -> None:
    """An axis of counts, such as epochs, gets no ticks between them."""
    from matplotlib import ticker

    if all(value is not None and value % 1 == 0 for value in values):
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axis.set_major_locator(locator)
        axis.set_major_formatter("{x:,.0f}")


def _add_legend(axes: "Axes", lines: Sequence["Line2D"], names: Sequence[str]) -> None:
    entry_width = max(map(len, names)) + 9
    columns = max(_LEGEND_WIDTH // entry_width, 1)
    # The names are set afterwards, since a legend leaves out one that begins with an underscore.
    placeholders = ["-"] * len(names)
    legend = axes.legend(
        lines, placeholders, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _draw(axes: "Axes", series: Series, place: int) -> "Line2D":
    x, y = np.array(series.x, float), np.array(series.y, float)
    shown = [i for i in np.argsort(x) if np.isfinite(y[i])]
    colour_number = place if series.colour is None else series.colour
    colour = COLOURS[colour_number % len(COLOURS)]
    if series.low is not None and series.high is not None:
        low, high = np.array(series.low, float), np.array(series.high, float)
        axes.fill_between(x[shown], low[shown], high[shown], color=colour, alpha=0.16, linewidth=0)
    (line,) = axes.plot(
        x[shown],
        y[shown],
        color=colour,
        linestyle=_DASHES[(place if series.dash is None else series.dash) % len(_DASHES)],
        drawstyle="steps-post" if series.steps else "default",
        marker=_MARKERS[colour_number % len(_MARKERS)],
        markevery=1 if len(shown) <= _MOST_MARKERS else len(shown) // _FEW_MARKERS,
        markersize=4,
        clip_on=False,
    )
    return line
