"""A gradient attack for threat models that choose positions, such as L0 and patches.

Every position has a colour ready, and a worth: a running mean of how much that colour would raise
the loss, to first order. The attack shows the model the allowed positions of the greatest worth.
The first step is therefore the best one for a linear loss. After it the colours take signed steps,
and noise in the worth tries other positions. Both fade, as in annealing.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..rows import channel_sum, finite_part, per_row, row_max
from ..searches import Move, Reading, Search
from ..threats import ThreatModel, box_bounds
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from .budget import Budget

_STRIDE = 0.5  # Of the colours at first, in widths of the box.
_RENEWAL = 0.3  # The latest gradient's weight in the worth at first.
_NOISE = 2.0  # At first, as a share of each position's worth.


@replaceable
class _State(NamedTuple):
    x: Tensor
    key: Key
    point: Tensor
    colour: Tensor
    worth: Tensor
    heat: Tensor  # It falls from 1 to 0.


def greedy_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    if not threat.chooses_positions:
        raise InputError(
            f"greedy is an attack for l0 and patch, and not for {threat.norm}, which would need "
            "the method best_positions."
        )
    return greedy_search(threat, budget.steps)


def greedy_search(threat: ThreatModel, steps: int) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        heat = per_row(x.new_ones(len(x)), x)
        return _State(x, key, point=x, colour=x, worth=channel_sum(x), heat=heat)

    first = Move(partial(_first, threat))
    later = Move(partial(_update, threat, 1 / steps))
    return Search(start, [first] + [later] * (steps - 1))


def _first(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    low, high = box_bounds(threat, state.x)
    colour = threat.clamp_to_box(state.x + (high - low) * reading.grad.sign())
    worth = _gains(reading.grad, colour, state.x)
    point = torch.where(threat.best_positions(worth), colour, state.x)
    return state._replace(point=point, colour=colour, worth=worth)


def _update(threat: ThreatModel, cooling: float, state: _State, reading: Reading) -> _State:
    x, heat = state.x, state.heat - cooling
    low, high = box_bounds(threat, x)
    stride = _STRIDE * heat * (high - low)
    colour = threat.clamp_to_box(state.colour + stride * reading.grad.sign())
    worth = torch.lerp(state.worth, _gains(reading.grad, colour, x), _RENEWAL * heat)
    noise = random.uniform(state.key, worth.shape[1:], -_NOISE, _NOISE).to(x.dtype)
    point = torch.where(threat.best_positions(worth * (1 + heat * noise)), colour, x)
    return _State(x, random.fold(state.key, 0), point, colour, worth, heat)


def _gains(grad: Tensor, colour: Tensor, x: Tensor) -> Tensor:
    """How much each position's colour would raise the loss, to first order.

    The gradient is scaled, as it may grow by orders of magnitude on the way.
    """
    grad = finite_part(grad)
    return channel_sum(grad / row_max(grad.abs()).clamp_min(1e-30) * (colour - x))
