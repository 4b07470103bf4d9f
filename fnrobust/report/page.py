"""A report as one HTML page that needs no other file, no script and no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from ._curves import accuracy_panels
from ._sections import facts, headlines, sections
from .charts import Panel, Series, as_element
from .images import Picture
from .results import Results
from .table import as_html

Epochs = Sequence[Mapping[str, Any]]
"""The lines of a run's metrics.jsonl."""


def render_page(
    results: Results, pictures: Sequence[Picture], history: Epochs, *, whole: bool = True
) -> str:
    """The page of a report.

    Args:
        history: The epochs of the model's run, if it has one.
        whole: False gives one element, whose style leaves the rest of a notebook alone.
    """
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        whole=whole,
        name=results.model.name,
        headlines=headlines(results),
        warnings=zip(results.warnings, results.warning_codes, strict=True),
        curves=_accuracy_charts(results),
        spending=_spending_chart(results),
        sections=sections(results),
        pictures=pictures,
        training=_training_charts(history),
        facts=facts(results),
        as_html=as_html,
    )


def _accuracy_charts(results: Results) -> list[str]:
    panels = accuracy_panels(results)
    if results.threats is not None and len(panels) == len(results.threats):
        return []  # With one radius for each norm, the table of threat models says it all.
    return [as_element(panel) for panel in panels]


def _spending_chart(results: Results) -> str | None:
    """How the count fell as passes were spent. A flat end shows that it had settled."""
    lines = []
    for colour, attacked in enumerate(results.by_threat, 1):
        # The first point is the clean count, beside which the later changes would not show.
        points = attacked.spending[1:]
        if len(points) > 1:
            passes = [point.passes for point in points]
            counts = [point.robust_correct for point in points]
            lines.append(Series(attacked.threat_name, passes, counts, colour=colour, steps=True))
    if not lines:
        return None
    return as_element(Panel(lines, "Passes through the model", "Images that stand"))


def _training_charts(history: Epochs) -> list[str]:
    if not history:
        return []

    def line(name: str, key: str, colour: int, dash: int = 0) -> Series:
        epochs = [row["epoch"] for row in history]
        return Series(name, epochs, [row.get(key) for row in history], colour=colour, dash=dash)

    accuracies = [
        line("Clean", "val_accuracy", colour=0),
        line("Robust", "val_robust_accuracy", colour=1),
        line("Clean, EMA", "ema_val_accuracy", colour=0, dash=1),
        line("Robust, EMA", "ema_val_robust_accuracy", colour=1, dash=1),
    ]
    measured = [series for series in accuracies if any(y is not None for y in series.y)]
    return [
        as_element(Panel(measured, "Epoch", "Held-out accuracy", percent=True)),
        as_element(Panel([line("Training loss", "train_loss", colour=2)], "Epoch", "Loss")),
    ]
