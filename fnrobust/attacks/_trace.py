"""Watching an attack, pass by pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..goals import MISCLASSIFICATION, Goal, Loss
from ..searches import Attack, ModelScore, lowest_loss
from ..threats import ThreatModel
from ..tree.types import Key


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
    loss: Loss | None = None,
    goal: Goal = MISCLASSIFICATION,
    soften: bool = False,
) -> tuple[Tensor, list[TracePoint]]:
    """Run any attack on `loss(model(z), y)`, and record every point that it tries.

    This reads values on the host, so it belongs outside a compiled step. The keywords are those
    of `ModelScore`.

    Returns:
        The attacked images, and a record for each pass. The last record is of those images.
    """
    points: list[TracePoint] = []
    began = time.perf_counter()
    previous = x
    best_loss = lowest_loss(x)
    robust = torch.ones_like(best_loss, dtype=torch.bool)

    def watched(z: Tensor) -> Tensor:
        nonlocal previous, best_loss, robust
        logits = model(z)
        with torch.no_grad():
            losses = score.loss_of(logits)
            correct = ~goal.broken(logits, y)
            best_loss = torch.fmax(best_loss, losses)
            robust = robust & correct
            point = TracePoint(
                loss=_mean(losses),
                best_loss=_mean(best_loss),
                accuracy=_mean(correct),
                robust_accuracy=_mean(robust),
                step=_mean(threat.size(z - previous)),
                seconds=time.perf_counter() - began,
            )
        points.append(point)
        previous = z.detach()
        return logits

    score = ModelScore(watched, y, loss=loss, goal=goal, soften=soften)
    x_adv = attack(score, x, key)
    with torch.no_grad():
        watched(x_adv)
    return x_adv, points


def _mean(values: Tensor) -> float:
    return values.double().mean().item()
