"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
from PIL import Image
from torch import Tensor

from . import document
from ._curves import panels_of
from .charts import Series, as_element, line_chart
from .document import Document

SHOWN = 8
"""Adversarial examples on the page."""

_MOST_CLASSES = 40
_TRAINING = {
    "val_accuracy": ("Clean", 0, False),
    "val_robust_accuracy": ("Robust", 1, False),
    "ema_val_accuracy": ("Clean, EMA", 0, True),
    "ema_val_robust_accuracy": ("Robust, EMA", 1, True),
}


def page(
    report: Document,
    pictures: Sequence[Mapping[str, Any]],
    history: Sequence[Mapping[str, Any]],
    *,
    whole: bool = True,
) -> str:
    """The page of a report.

    Args:
        history: The rows of the model's run, if it has one.
        whole: False gives one element, whose style leaves the rest of a notebook alone.
    """
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    bars = report["per_class"]
    if len(bars) > _MOST_CLASSES:
        bars = sorted(bars, key=lambda c: c["robust_correct"] / c["n"])[:_MOST_CLASSES]
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        report=report,
        document=document,
        curves=[as_element(panel) for panel in panels_of(report)],
        spending=_spending(report),
        training=_training(history),
        bars=bars,
        pictures=pictures,
        whole=whole,
    )


def pictures_of(
    report: Document, classes: Sequence[str], x: Any, adversarial: Mapping[int, Tensor]
) -> list[dict[str, Any]]:
    """The first adversarial examples, if the inputs `x` are grey or colour images."""
    if len(x.shape) != 4 or x.shape[1] not in (1, 3):
        return []
    labels, predictions = (report["examples"][name] for name in ("labels", "predictions"))
    return [
        {
            "number": i,
            "label": classes[labels[i]],
            "prediction": classes[predictions[i]] if predictions[i] >= 0 else "no class",
            **_triple(as_floats(x[i : i + 1])[0], adversarial[i]),
        }
        for i in sorted(adversarial)[:SHOWN]
    ]


def as_floats(images: Tensor) -> Tensor:
    """Images as the attacks saw them, in a float32 tensor of their own on the CPU."""
    copy = images.detach().to("cpu", torch.float32, copy=True)
    return copy.div_(255) if images.dtype == torch.uint8 else copy


def _spending(report: Document) -> str | None:
    """How the count fell as passes were spent. A flat end shows that it had settled."""
    series = [
        Series(
            document.threat_name(each),
            [point["passes"] for point in points],
            [point["robust_correct"] for point in points],
            colour=place,
            steps=True,
        )
        for place, each in enumerate(document.threats_of(report), 1)
        # The first point is the clean count, beside which the later changes would not show.
        if len(points := each.get("spending", [])[1:]) > 1
    ]
    x_label = "Passes through the model"
    return line_chart(series, x_label=x_label, y_label="Images that stand") if series else None


def _training(history: Sequence[Mapping[str, Any]]) -> list[str]:
    if not history:
        return []
    epochs = [row["epoch"] for row in history]
    accuracies = [
        Series(name, epochs, [row.get(key) for row in history], dashed=dashed, colour=colour)
        for key, (name, colour, dashed) in _TRAINING.items()
        if any(row.get(key) is not None for row in history)
    ]
    loss = Series("Training loss", epochs, [row.get("train_loss") for row in history], colour=2)
    return [
        line_chart(accuracies, x_label="Epoch", y_label="Held-out accuracy", percent=True),
        line_chart([loss], x_label="Epoch", y_label="Loss"),
    ]


def _triple(clean: Tensor, attacked: Tensor) -> dict[str, str]:
    difference = attacked - clean
    stretched = 0.5 + difference / (2 * difference.abs().max().clamp(min=1e-12))
    return {"clean": _png(clean), "adversarial": _png(attacked), "difference": _png(stretched)}


def _png(image: Tensor) -> str:
    pixels = (image.clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 2, 0).squeeze(2).numpy()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
