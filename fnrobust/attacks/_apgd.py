"""Auto-PGD (Croce & Hein 2020, 2021), for training and for evaluation."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from ..errors import check_range
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._norms import sparse_sign
from .call import Attack, Built
from .rows import pick, total, wide
from .score import Reading, Score, read
from .search import Budget, Move, Search, improves, record, run
from .threat import Region, ThreatModel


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

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        search = _search(threat, steps, random_start)
        return run(search, lambda move, z: read(score, z, bool(move.gradient), eot), x, key).best

    options = {"steps": steps, "random_start": random_start, "eot": eot}
    return Built(attack, apgd, threat, options, None if random_start else {"random_start": True})


def apgd_for_training(threat: ThreatModel, *, steps: int = 2, start: str = "none") -> Attack:
    return apgd(threat, steps=steps, random_start=start != "none")


def apgd_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    return (_shrinking_search if budget.large_radii else _search)(threat, budget.steps)


def _search(threat: ThreatModel, steps: int, random_start: bool = True) -> Search:
    if threat.sparse:
        start = partial(_sparse_start, threat, random_start)
        return Search(start, _sparse_iterations(threat, steps, True), keeps_best=True)
    first = (Move(partial(_first, threat)),)
    plain = (Move(partial(_update, threat, 0)),)
    iterations = [first] + [plain] * (steps - 1) + [(Move(record, 0),)]
    window = at = max(int(0.22 * steps), 1)
    checkpoints: dict[int, tuple[Move]] = {}
    while at < steps:
        if window not in checkpoints:
            checkpoints[window] = (Move(partial(_update, threat, window)),)
        iterations[at] = checkpoints[window]
        window = max(window - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        at += window
    return Search(partial(_start, threat, random_start), iterations, keeps_best=True)


def _shrinking_search(threat: ThreatModel, steps: int) -> Search:
    """L1-APGD at three times the radius, then twice, then once. Only the last can fool."""
    early = math.ceil(0.3 * steps)
    if steps <= 2 * early:
        return _search(threat, steps)
    triple, double = threat.with_radius(3 * threat.eps), threat.with_radius(2 * threat.eps)

    def start(x: Tensor, key: Key) -> _Sparse:
        noise = random.normal(key, x.shape[1:]).to(x.dtype)
        return _sparse_from(triple, x + noise, x)

    return Search(
        start,
        [
            *_sparse_iterations(triple, early, False)[:-1],
            (Move(partial(_shrink, double), 0),),
            *_sparse_iterations(double, early, False)[:-1],
            (Move(partial(_shrink, threat), 0),),
            *_sparse_iterations(threat, steps - 2 * early, True),
        ],
        keeps_best=True,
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
    z = threat.stretch(threat.noise_like(key, x), x) if random_start else threat.clamp_to_box(x)
    zero = x.new_zeros(x.shape[0])
    lowest = zero - math.inf
    # The authors compare the first iterate's loss with 0, and published results rest on that.
    return _Dense(
        threat.region_of(x),
        z,
        z,
        z,
        z,
        lowest,
        zero.bool(),
        wide(zero, x) + 2 * threat.radius_for(x),
        zero,
        zero,
        lowest,
    )


def _first(threat: ThreatModel, state: _Dense, reading: Reading) -> _Dense:
    z, direction = state.point, threat.ascend(reading.grad)
    return state._replace(
        point=threat.project_onto(torch.addcmul(z, state.step_size, direction), state.region),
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
        step_size = pick(stalled, step_size / 2, step_size)
        rises, to_beat = torch.zeros_like(rises), best_loss.masked_fill(stalled, -math.inf)
    ahead = threat.project_onto(torch.addcmul(z, step_size, direction), state.region)
    moved = torch.add(torch.lerp(z, ahead, 0.75), z - state.previous, alpha=0.25)
    return _Dense(
        region=state.region,
        point=threat.project_onto(moved, state.region),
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
    plain = (Move(partial(_sparse_update, threat, False, decisive)),)
    checked = (Move(partial(_sparse_update, threat, True, decisive)),)
    period = max(int(0.04 * steps), 1)
    iterations: list[tuple[Move, ...]] = [
        checked if t and t % period == 0 else plain for t in range(steps)
    ]
    return [*iterations, (Move(record, 0),)]


def _sparse_start(threat: ThreatModel, random_start: bool, x: Tensor, key: Key) -> _Sparse:
    pixels = x.new_zeros(x.shape[0]) + math.prod(x.shape[1:])
    if random_start:
        return _sparse_state(threat, threat.sample(key, x), x, 0.2 * pixels, pixels)
    return _sparse_state(threat, threat.clamp_to_box(x), x, 0.05 * pixels, pixels)


def _sparse_from(threat: ThreatModel, z: Tensor, x: Tensor) -> _Sparse:
    z = threat.project(z, x)
    support = _support(z, x)
    return _sparse_state(threat, z, x, support / 1.5, support)


def _sparse_state(
    threat: ThreatModel, z: Tensor, x: Tensor, moving: Tensor, support: Tensor
) -> _Sparse:
    zero = torch.zeros_like(support)
    step_size = wide(zero, x) + threat.radius_for(x)
    return _Sparse(x, z, z, z, zero - math.inf, zero.bool(), step_size, moving, support)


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
        radius = threat.radius_for(z)
        shorter = (step_size / 1.5).clamp(min=radius / 10)
        step_size = torch.where(wide(sparser, z), radius, shorter)
        moving = support / 1.5
    direction = sparse_sign(grad, wide(moving.ceil().clamp_min(1), z))
    return _Sparse(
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


def _support(z: Tensor, x: Tensor) -> Tensor:
    return total((z - x).sign().abs()).flatten()
