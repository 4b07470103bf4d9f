"""APGD under L1 (Croce & Hein 2021): steps that move few pixels, and adapt how many."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from ..rows import per_row, row_sum, where_rows
from ..searches import Move, Reading, Search, improves, lowest_loss, none_fooled, record
from ..threats import ThreatModel, sparse_sign
from ..torch_internals.tracing import replaceable
from ..tree.types import Key


@replaceable
class _State(NamedTuple):
    x: Tensor
    point: Tensor
    best: Tensor
    best_grad: Tensor
    best_loss: Tensor
    fooled: Tensor
    step_size: Tensor
    moving: Tensor  # How many pixels a step moves.
    support: Tensor  # How many the best point had changed at the last checkpoint.


def sparse_search(threat: ThreatModel, steps: int, random_start: bool) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        pixels = x.new_zeros(x.shape[0]) + math.prod(x.shape[1:])
        if random_start:
            return _state_at(threat, threat.sample(key, x), x, 0.2 * pixels, pixels)
        return _state_at(threat, threat.clamp_to_box(x), x, 0.05 * pixels, pixels)

    moves = [*_steps(threat, steps, can_fool=True), Move(record, gradient=0)]
    return Search(start, moves, keeps_best=True)


def from_large_radii(threat: ThreatModel, steps: int) -> Search:
    """Search at three times the radius, then twice, then once. Only the last part can fool."""
    early = math.ceil(0.3 * steps)
    if steps <= 2 * early:
        return sparse_search(threat, steps, random_start=True)
    triple, double = threat.with_radius(3 * threat.eps), threat.with_radius(2 * threat.eps)

    def start(x: Tensor, key: Key) -> _State:
        noise = random.normal(key, x.shape[1:]).to(x.dtype)
        return _restart_from(triple, x + noise, x)

    moves = [
        *_steps(triple, early, can_fool=False),
        Move(partial(_enter_ball, double), gradient=0),
        *_steps(double, early, can_fool=False),
        Move(partial(_enter_ball, threat), gradient=0),
        *_steps(threat, steps - 2 * early, can_fool=True),
        Move(record, gradient=0),
    ]
    return Search(start, moves, keeps_best=True)


def _steps(threat: ThreatModel, steps: int, *, can_fool: bool) -> list[Move]:
    """The moves at one radius, with a checkpoint after every 4% of them."""
    plain = Move(partial(_step, threat, False, can_fool))
    checkpoint = Move(partial(_step, threat, True, can_fool))
    period = max(int(0.04 * steps), 1)
    return [checkpoint if step > 0 and step % period == 0 else plain for step in range(steps)]


def _state_at(threat: ThreatModel, z: Tensor, x: Tensor, moving: Tensor, support: Tensor) -> _State:
    return _State(
        x=x,
        point=z,
        best=z,
        best_grad=z,  # The first step replaces it.
        best_loss=lowest_loss(x),
        fooled=none_fooled(x),
        step_size=per_row(torch.zeros_like(support), x) + threat.radius_for(x),
        moving=moving,
        support=support,
    )


def _restart_from(threat: ThreatModel, z: Tensor, x: Tensor) -> _State:
    z = threat.project(z, x)
    support = _changed_pixels(z, x)
    return _state_at(threat, z, x, support / 1.5, support)


def _enter_ball(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    """Go on in a smaller ball, from the best point so far."""
    best = where_rows(reading.loss > state.best_loss, state.point, state.best)
    return _restart_from(threat, best, state.x)


def _step(
    threat: ThreatModel, checkpoint: bool, can_fool: bool, state: _State, reading: Reading
) -> _State:
    z, grad = state.point, reading.grad
    counted = reading if can_fool else Reading(reading.loss)
    better, fooled = improves(counted, state.best_loss, state.fooled)
    best = where_rows(better, z, state.best)
    best_grad = where_rows(better, grad, state.best_grad)

    step_size, moving, support = state.step_size, state.moving, state.support
    if checkpoint:
        # Where the best point has grown sparser, go back to it with a full step.
        support = _changed_pixels(best, state.x)
        sparser = support < 0.95 * state.support
        z = where_rows(sparser, best, z)
        grad = where_rows(sparser, best_grad, grad)
        radius = threat.radius_for(z)
        shorter = (step_size / 1.5).clamp(min=radius / 10)
        step_size = torch.where(per_row(sparser, z), radius, shorter)
        moving = support / 1.5

    direction = sparse_sign(grad, per_row(moving.ceil().clamp_min(1), z))
    return _State(
        x=state.x,
        point=threat.project(torch.addcmul(z, step_size, direction), state.x),
        best=best,
        best_grad=best_grad,
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
        step_size=step_size,
        moving=moving,
        support=support,
    )


def _changed_pixels(z: Tensor, x: Tensor) -> Tensor:
    return row_sum((z - x).sign().abs()).flatten()
