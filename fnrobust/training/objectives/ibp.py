"""Training for proofs: the loss of interval bounds, with the initialisation and ramp that it needs.

The method is interval bound propagation (Gowal et al. 2018), mixed with the adversarial loss as in
MTL-IBP (De Palma et al. 2024). The initialisation, the ramp and the penalties of the warm-up are
those of Shi et al. (2021).
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import attacks, bounds, random
from ...errors import check_range
from ...tree import Scalar
from ...tree.types import Batch, Key, Weights
from ._shared import CROSS_ENTROPY, accuracies, attacked_images
from .basic import adversarial, standard
from .criteria import matched
from .protocols import Forward, Metrics, Objective

_LEAST_SHARE = 1e-3
"""Of the radius, at the start of the ramp. Much less would be lost in the rounding of a pixel."""

_TOLERATED_RATIO = 0.5
_TINY = 1e-12


def ibp(
    graph: bounds.Graph,
    threat: attacks.ThreatModel,
    attack: attacks.Attack | None = None,
    *,
    alpha: Scalar = 0.5,
    l1: Scalar | None = None,
    warmup_penalty: Scalar | None = None,
) -> Objective:
    """α·log(1 + Σ exp(−m_k)) + (1 − α)·ℓ(f(z), y), where intervals bound each margin by m_k.

    The attack finds z. With no attack, the loss is the first term alone, with α = 1. The bounds
    are of the model with no dropout, and with the statistics that batch norm took from z, or with
    no attack from x. The metric "proved_accuracy" is the share of examples with every m_k > 0.

    Args:
        graph: The model's, from `bounds.trace`.
        threat: What the intervals cover. Raise its radius gradually, as `ibp_ramp` does.
        l1: The weight of Σ|w| over the kernels and matrices that train.
        warmup_penalty: The weight of two penalties, on intervals that widen and on ReLUs that
            are mostly on or mostly off. Let it fall to 0 as the radius rises.
    """
    bounds.check_threat(threat)
    check_range("alpha", alpha, at_least=0, at_most=1)
    check_range("l1", l1, at_least=0)
    check_range("warmup_penalty", warmup_penalty, at_least=0)

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Tensor, Metrics]:
        images = batch.x if attack is None else attacked_images(batch)
        logits, statistics = forward.with_statistics(images)
        logits, y = matched(logits, batch.y)
        if y.ndim > 1:
            raise TypeError("IBP needs hard labels, so it cannot follow Mixup or CutMix.")

        params, buffers, _ = forward.model
        network = graph.bind({**params, **buffers, **statistics})
        intervals = bounds.intervals(network, bounds.region_of(threat, batch.x))
        margins = bounds.margins(intervals, y)
        value = F.pad(-margins, (1, 0)).logsumexp(-1)

        if attack is None:
            metrics = accuracies(y, clean=logits)
        else:
            metrics = accuracies(y, attacked=logits)
            value = alpha * value + (1 - alpha) * CROSS_ENTROPY(logits, y)
        if l1 is not None:
            value = value + l1 * _l1_norm(params)
        if warmup_penalty is not None:
            value = value + warmup_penalty * _warmup_penalties(intervals)
        return value, {**metrics, "proved_accuracy": (margins > 0).all(-1)}

    return Objective((standard() if attack is None else adversarial(attack)).prepare, loss)


def ibp_ramp(progress: float) -> float:
    """The share of the radius at a fraction u of the ramp: (4u)⁴/13 up to ¼, and then a line to 1.

    It is never below a thousandth.
    """
    u = min(progress, 1.0)
    share = (4 * u) ** 4 / 13 if u < 1 / 4 else (16 * u - 3) / 13
    return max(share, _LEAST_SHARE)


def ibp_initialize(module: nn.Module, key: Key) -> None:
    """Draw the weights of the linear and convolution layers anew, in place, from N(0, 2π/fan-in²).

    Then a layer and its ReLU keep the width of an interval, where the usual initialisations
    multiply it by about √fan-in.
    """
    layers = [each for each in module.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    with torch.no_grad(), random.forked(key):
        for layer in layers:
            fan_in = layer.weight[0].numel()
            layer.weight.normal_(std=math.sqrt(2 * math.pi) / fan_in)


def _l1_norm(params: Weights) -> Tensor | int:
    return sum(weight.abs().sum() for weight in params.values() if weight.ndim > 1)


def _warmup_penalties(intervals: bounds.Bounds) -> Tensor | float:
    """The mean over the layers of ReLUs. Each penalty is 0 while its ratio is tolerated."""
    image_radius = intervals.values[0].radius.mean()
    penalties = []
    for inputs in bounds.relu_inputs(intervals).values():
        centre, is_on, is_off = inputs.centre, inputs.low > 0, inputs.high < 0
        penalties.append(
            _shortfall(image_radius, inputs.radius.mean())
            + _imbalance(centre.abs(), is_on, is_off)
            + _imbalance((centre - centre.mean()).square(), is_on, is_off)
        )
    return sum(penalties) / max(len(penalties), 1)


def _imbalance(values: Tensor, is_on: Tensor, is_off: Tensor) -> Tensor:
    """Between the sum over the units that are on for certain, and that over those that are off."""
    on, off = (values * is_on).sum(), (values * is_off).sum()
    return _shortfall(torch.minimum(on, off), torch.maximum(on, off))


def _shortfall(part: Tensor, whole: Tensor) -> Tensor:
    """From 0, where the ratio of the two is tolerated, up to 1 where it is 0."""
    return F.relu(1 - (part + _TINY) / (whole + _TINY) / _TOLERATED_RATIO)
