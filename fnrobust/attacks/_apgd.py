"""Auto-PGD (Croce & Hein 2020, 2021), for training and for evaluation."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from .._errors import check_range
from .._tracing import replaceable
from .._types import Key
from ._rows import keys_for, pick, total, wide
from ._search import Attack, Move, Reading, Score, Search, improves, read, run
from ._threat import Region, ThreatModel, sparse_sign


def apgd(threat: ThreatModel, *, steps: int, random_start: bool = False, eot: int = 1) -> Attack:
    """PGD that sets its own step size, and returns the point of highest score that it saw.

    Under Linf and L2 it takes steps of 2·eps with momentum. At fixed checkpoints, an example
    whose score has stalled halves its step and goes back to its best point. Under L1 it takes
    sparse steps, and adapts their sparsity. The defaults are the training form of Singh et al.
    2023. It costs `steps` + 1 forward passes and `steps` backward passes.

    Args:
        random_start: Start at random on the ball's surface, as evaluations do, and not at x.
        eot: Passes to average each score and gradient over, for a randomised model.
    """
    check_range("steps", steps, at_least=1)
    check_range("eot", eot, at_least=1)
    search = apgd_search(threat, steps, random_start)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        return run(search, lambda z, gradient: read(score, z, gradient, eot), x, key).best

    return attack


def apgd_search(threat: ThreatModel, steps: int, random_start: bool = True) -> Search:
    if threat.order == 1:
        start = partial(_sparse_start, threat, random_start)
        return Search(start, _sparse_iterations(threat, steps, True))
    first = (Move(partial(_first, threat), True),)
    plain = (Move(partial(_update, threat, 0), True),)
    iterations = [first] + [plain] * (steps - 1) + [(Move(partial(_last), False),)]
    window = at = max(int(0.22 * steps), 1)
    while at < steps:
        iterations[at] = (Move(partial(_update, threat, window), True),)
        window = max(window - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        at += window
    return Search(partial(_start, threat, random_start), iterations)


def shrinking_search(threat: ThreatModel, steps: int) -> Search:
    """L1-APGD at three times the radius, then twice, then once. Only the last can fool."""
    early = math.ceil(0.3 * steps)
    if steps <= 2 * early:
        return apgd_search(threat, steps)
    triple, double = type(threat)(3 * threat.eps), type(threat)(2 * threat.eps)

    def start(x: Tensor, key: Key) -> _Sparse:
        noise = random.normal(keys_for(key, x), x.shape[1:]).to(x.dtype)
        return _sparse_from(triple, x + noise, x)

    return Search(
        start,
        [
            *_sparse_iterations(triple, early, False)[:-1],
            (Move(partial(_shrink, double), False),),
            *_sparse_iterations(double, early, False)[:-1],
            (Move(partial(_shrink, threat), False),),
            *_sparse_iterations(threat, steps - 2 * early, True),
        ],
    )


@replaceable
class _Dense(NamedTuple):
    region: Region
    point: Tensor
    previous: Tensor
    best: Tensor
    best_direction: Tensor
    best_loss: Tensor
    fooled: Tensor
    step_size: Tensor
    last_loss: Tensor
    rises: Tensor  # How often the loss rose since the last checkpoint.
    to_beat: Tensor  # The best loss at the last checkpoint, or −∞ if that halved the step.


def _start(threat: ThreatModel, random_start: bool, x: Tensor, key: Key) -> _Dense:
    z = (x + threat._rim(key, x) if random_start else x).clamp(0, 1)
    zero = x.new_zeros(x.shape[0])
    lowest = zero - math.inf
    # The authors compare the first iterate's loss with 0, and published results rest on that.
    return _Dense(
        threat._region(x),
        z,
        z,
        z,
        z,
        lowest,
        zero.bool(),
        zero + 2 * threat.eps,
        zero,
        zero,
        lowest,
    )


def _first(threat: ThreatModel, state: _Dense, reading: Reading) -> _Dense:
    z, direction = state.point, threat.ascend(reading.grad)
    return state._replace(
        point=threat._confine(torch.addcmul(z, wide(state.step_size, z), direction), state.region),
        best_direction=direction,
        best_loss=reading.loss,
        fooled=state.fooled if reading.fooled is None else reading.fooled,
    )


def _update(threat: ThreatModel, window: int, state: _Dense, reading: Reading) -> _Dense:
    """Record a reading, apply the checkpoint that ends `window` iterations (if not 0), and step."""
    z, direction = state.point, threat.ascend(reading.grad)
    better, fooled = improves(reading, state.best_loss, state.fooled)
    best, best_direction = (
        pick(better, z, state.best),
        pick(better, direction, state.best_direction),
    )
    best_loss = torch.where(better, reading.loss, state.best_loss)
    rises = state.rises + (reading.loss > state.last_loss)
    step_size, to_beat = state.step_size, state.to_beat
    if window:
        stalled = (rises <= 0.75 * window) | (best_loss <= to_beat)
        z, direction = pick(stalled, best, z), pick(stalled, best_direction, direction)
        step_size = torch.where(stalled, step_size / 2, step_size)
        rises, to_beat = torch.zeros_like(rises), best_loss.masked_fill(stalled, -math.inf)
    ahead = threat._confine(torch.addcmul(z, wide(step_size, z), direction), state.region)
    moved = torch.add(torch.lerp(z, ahead, 0.75), z - state.previous, alpha=0.25)
    return _Dense(
        region=state.region,
        point=threat._confine(moved, state.region),
        previous=z,
        best=best,
        best_direction=best_direction,
        best_loss=best_loss,
        fooled=fooled,
        step_size=step_size,
        last_loss=reading.loss,
        rises=rises,
        to_beat=to_beat,
    )


def _last(state: _Dense | _Sparse, reading: Reading) -> _Dense | _Sparse:
    better, fooled = improves(reading, state.best_loss, state.fooled)
    return state._replace(
        best=pick(better, state.point, state.best),
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
    )


@replaceable
class _Sparse(NamedTuple):
    x: Tensor
    point: Tensor
    best: Tensor
    best_grad: Tensor
    best_loss: Tensor
    fooled: Tensor
    step_size: Tensor
    moving: Tensor  # How many pixels a step moves.
    support: Tensor  # How many the best point had changed at the last checkpoint.


def _sparse_iterations(threat: ThreatModel, steps: int, decisive: bool) -> list[tuple[Move, ...]]:
    plain = (Move(partial(_sparse_update, threat, False, decisive), True),)
    checked = (Move(partial(_sparse_update, threat, True, decisive), True),)
    period = max(int(0.04 * steps), 1)
    iterations: list[tuple[Move, ...]] = [
        checked if t and t % period == 0 else plain for t in range(steps)
    ]
    return [*iterations, (Move(partial(_last), False),)]


def _sparse_start(threat: ThreatModel, random_start: bool, x: Tensor, key: Key) -> _Sparse:
    pixels = x.new_zeros(x.shape[0]) + math.prod(x.shape[1:])
    if random_start:
        return _sparse_state(threat, threat.sample(key, x), x, 0.2 * pixels, pixels)
    return _sparse_state(threat, x.clamp(0, 1), x, 0.05 * pixels, pixels)


def _sparse_from(threat: ThreatModel, z: Tensor, x: Tensor) -> _Sparse:
    z = threat.project(z, x)
    support = _support(z, x)
    return _sparse_state(threat, z, x, support / 1.5, support)


def _sparse_state(
    threat: ThreatModel, z: Tensor, x: Tensor, moving: Tensor, support: Tensor
) -> _Sparse:
    zero = torch.zeros_like(support)
    return _Sparse(x, z, z, z, zero - math.inf, zero.bool(), zero + threat.eps, moving, support)


def _shrink(threat: ThreatModel, state: _Sparse, reading: Reading) -> _Sparse:
    best = pick(reading.loss > state.best_loss, state.point, state.best)
    return _sparse_from(threat, best, state.x)


def _sparse_update(
    threat: ThreatModel, checkpoint: bool, decisive: bool, state: _Sparse, reading: Reading
) -> _Sparse:
    z, grad = state.point, reading.grad
    counted = reading if decisive else Reading(reading.loss)
    better, fooled = improves(counted, state.best_loss, state.fooled)
    best, best_grad = pick(better, z, state.best), pick(better, grad, state.best_grad)
    step_size, moving, support = state.step_size, state.moving, state.support
    if checkpoint:
        support = _support(best, state.x)
        sparser = support < 0.95 * state.support
        z, grad = pick(sparser, best, z), pick(sparser, best_grad, grad)
        step_size = torch.where(sparser, threat.eps, (step_size / 1.5).clamp(min=threat.eps / 10))
        moving = support / 1.5
    direction = sparse_sign(grad, wide(moving.ceil().clamp_min(1), z))
    return _Sparse(
        x=state.x,
        point=threat.project(torch.addcmul(z, wide(step_size, z), direction), state.x),
        best=best,
        best_grad=best_grad,
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
        step_size=step_size,
        moving=moving,
        support=support,
    )


def _support(z: Tensor, x: Tensor) -> Tensor:
    return total((z - x).sign().abs()).flatten()
