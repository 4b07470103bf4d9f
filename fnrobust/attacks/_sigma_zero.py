"""σ-zero (Cinà et al. 2025): a search for the fewest pixels whose change fools the model.

It runs Adam on the margin, while that is negative, and on a smooth count of the changed pixels:

    mean over pixels of d² / (d² + σ)

After each step, changes below a threshold are undone. The threshold rises while the model is
fooled, and falls while it is not. Unlike in the paper, d is the change of a whole pixel in all its
channels, since that is what L0 counts here.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..rows import channel_sum, finite_part, per_row, row_max, where_rows
from ..searches import Reading, Search, none_fooled
from ..threats import ThreatModel, box_bounds
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._anneal import WIDE, softened_moves

_SIGMA = 1e-3
_FIRST_THRESHOLD = 0.3
_THRESHOLD_RATE = 10.0  # Over the steps of a run. That is the paper's 0.01 at its 1,000 steps.
_LAST_RATE = 0.1  # Adam's rate falls to this from 1, along a cosine.
_BETAS = 0.9, 0.999


@replaceable
class _State(NamedTuple):
    x: Tensor
    point: Tensor
    taken: Tensor  # The steps so far.
    mean: Tensor
    square: Tensor
    threshold: Tensor
    best: Tensor
    distance: Tensor  # Of the best point.
    fooled: Tensor  # Never true, since a point that fools does not end this search.


def sigma_zero(threat: ThreatModel, steps: int) -> Search:
    """Its result is the sparsest point seen that fools the model, or else the clean image."""

    def start(x: Tensor, key: Key) -> _State:
        zero = per_row(x.new_zeros(len(x)), x)
        return _State(
            x=x,
            point=x,
            taken=zero,
            mean=torch.zeros_like(x),
            square=torch.zeros_like(x),
            threshold=zero + _FIRST_THRESHOLD,
            best=x,
            distance=x.new_full((len(x),), math.inf),
            fooled=none_fooled(x),
        )

    moves = softened_moves(WIDE.dense, partial(_step, threat, steps), steps)
    return Search(start, moves, keeps_best=True)


def _step(threat: ThreatModel, steps: int, state: _State, reading: Reading) -> _State:
    assert reading.fooled is not None
    x, z, fooled = state.x, state.point, per_row(reading.fooled, state.x)
    distance = threat.size(z - x)
    nearer = reading.fooled & (distance < state.distance)

    low, high = box_bounds(threat, x)
    change = (z - x) / (high - low)
    squares = channel_sum(change.square())
    count_grad = 2 * _SIGMA * change / (squares + _SIGMA).square() / squares[0].numel()
    grad = torch.where(fooled, 0.0, finite_part(reading.grad) * (high - low)) - count_grad
    grad = grad / row_max(grad.abs()).clamp_min(1e-30)

    taken = state.taken + 1
    mean = state.mean.lerp(grad, 1 - _BETAS[0])
    square = state.square.lerp(grad.square(), 1 - _BETAS[1])
    spread = (square / (1 - _BETAS[1] ** taken)).sqrt() + 1e-8
    rate = _LAST_RATE + (1 - _LAST_RATE) * (1 + torch.cos(math.pi * state.taken / steps)) / 2
    moved = threat.clamp_to_box(z + (high - low) * rate * mean / (1 - _BETAS[0] ** taken) / spread)

    push = _THRESHOLD_RATE / steps * rate
    threshold = (state.threshold + torch.where(fooled, push, -push)).clamp(0, 1)
    squares = channel_sum(((moved - x) / (high - low)).square())
    channels = x[0].numel() // squares[0].numel()
    return state._replace(
        point=torch.where(squares < channels * threshold.square(), x, moved),
        taken=taken,
        mean=mean,
        square=square,
        threshold=threshold,
        best=where_rows(nearer, z, state.best),
        distance=torch.where(nearer, distance, state.distance),
    )
