"""What the built-in objectives have in common: smoothed labels, passes and accuracies."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ...errors import check_range
from ...tree.types import Batch
from .criteria import Criterion, as_classes, as_probabilities, class_logits, cross_entropy, matched
from .protocols import Forward, Metrics

CROSS_ENTROPY = cross_entropy()


def with_smoothing(criterion: Criterion, smoothing: float) -> Criterion:
    check_range("smoothing", smoothing, at_least=0, below=1)
    if not smoothing:
        return criterion

    def smoothed(logits: Tensor, y: Tensor) -> Tensor:
        logits, y = matched(logits, y)
        return criterion(logits, as_probabilities(y, logits, smoothing))

    return smoothed


def classifier(forward: Forward, *, train: bool) -> Callable[[Tensor], Tensor]:
    """The model in one mode, as a function from images to N×K logits."""
    return lambda x: class_logits(forward(x, train=train), x)


def attacked_images(batch: Batch) -> Tensor:
    if batch.x_adv is None:
        raise TypeError("The batch has no x_adv: pass it through the objective's prepare first.")
    return batch.x_adv


def accuracies(
    y: Tensor, *, clean: Tensor | None = None, attacked: Tensor | None = None
) -> Metrics:
    """The metrics "accuracy" from the clean logits, and "robust_accuracy" from the attacked ones.

    With more than five classes there are "top5_accuracy" and "robust_top5_accuracy" too. A mixed
    label counts as its largest class.
    """
    metrics = {}
    for prefix, outputs in (("", clean), ("robust_", attacked)):
        if outputs is None:
            continue
        logits, labels = matched(outputs, y)
        labels = as_classes(labels)
        metrics[f"{prefix}accuracy"] = logits.argmax(-1) == labels
        if logits.shape[-1] > 5:
            top5 = logits.detach().topk(5).indices
            metrics[f"{prefix}top5_accuracy"] = (top5 == labels.unsqueeze(-1)).any(-1)
    return metrics
