"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
from PIL import Image
from torch import Tensor

from ._charts import Series, line_chart
from ._document import Document, describe, with_interval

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
        facts=describe(report),
        with_interval=with_interval,
        curve=_curve(report),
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
        for i in itertools.islice(adversarial, SHOWN)
    ]


def as_floats(images: Tensor) -> Tensor:
    """Images as the attacks saw them, in a float32 tensor of their own on the CPU."""
    copy = images.detach().to("cpu", torch.float32, copy=True)
    return copy.div_(255) if images.dtype == torch.uint8 else copy


def _curve(report: Document) -> str | None:
    if report["suite"] == "clean" or report["threat"]["eps"] is None:
        return None
    points = {p["eps"]: p for p in report["curve"]} or {report["threat"]["eps"]: report}
    figures = {0.0: (report["clean_accuracy"], *report["clean_interval"])}
    figures.update(
        {eps: (p["robust_accuracy"], *p["robust_interval"]) for eps, p in points.items()}
    )
    accuracy, low, high = zip(*figures.values(), strict=True)
    series = Series(report["title"], list(figures), accuracy, low, high, colour=1)
    radius = f"Radius ({report['threat']['norm']})"
    return line_chart([series], x_label=radius, y_label="Accuracy", percent=True)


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
