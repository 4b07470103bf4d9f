"""Watching an attack, pass by pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..tree.types import Key
from ._losses import cross_entropy, margin
from .call import Attack
from .score import ModelScore
from .threat import ThreatModel


class TracePoint(NamedTuple):
    """Means over the batch, at one pass through the model.

    Attributes:
        loss: The loss at this point.
        best_loss: Each example's highest loss so far.
        accuracy: The share of examples that are correct at this point.
        robust_accuracy: The share that has been correct at every point so far.
        step: The distance from the previous point (at first, from x), in the threat's norm.
        seconds: The time since the attack began.
    """

    loss: float
    best_loss: float
    accuracy: float
    robust_accuracy: float
    step: float
    seconds: float


def trace(
    attack: Attack,
    threat: ThreatModel,
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    key: Key,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
) -> tuple[Tensor, list[TracePoint]]:
    """Run any attack on `loss(model(z), y)`, and record every point that it tries.

    This reads values on the host, so it belongs outside a compiled step.

    Returns:
        The attacked images, and a record for each pass. The last record is of those images.
    """
    points: list[TracePoint] = []
    previous, began = x, time.perf_counter()
    best = x.new_full((len(x),), -torch.inf)
    robust = torch.ones_like(best, dtype=torch.bool)

    def watched(z: Tensor) -> Tensor:
        nonlocal previous, best, robust
        logits = model(z)
        with torch.no_grad():
            losses = loss(logits, y)
            correct = margin(logits, y) <= 0
            best, robust = torch.fmax(best, losses), robust & correct
            columns = losses, best, correct, robust, threat.size(z - previous)
            means = [column.double().mean().item() for column in columns]
        points.append(TracePoint._make([*means, time.perf_counter() - began]))
        previous = z.detach()
        return logits

    x_adv = attack(ModelScore(watched, y, loss=loss), x, key)
    with torch.no_grad():
        watched(x_adv)
    return x_adv, points
