"""Auto-PGD (Croce & Hein 2020), for training and for evaluation. Under L1 it is `_sparse_apgd`."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import check_range
from ..rows import per_row, where_rows
from ..searches import (
    Attack,
    Move,
    Reading,
    Score,
    Search,
    improves,
    lowest_loss,
    none_fooled,
    read,
    record,
    run,
)
from ..threats import Region, ThreatModel
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._sparse_apgd import from_large_radii, sparse_search
from .budget import Budget
from .builtin import BuiltinAttack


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
    change = None if random_start else {"random_start": True}
    return BuiltinAttack(attack, apgd, threat, options, random_start=change)


def apgd_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    if budget.large_radii:
        return from_large_radii(threat, budget.steps)
    return _search(threat, budget.steps, random_start=True)


def _search(threat: ThreatModel, steps: int, random_start: bool) -> Search:
    if threat.sparse:
        return sparse_search(threat, steps, random_start)
    moves = [Move(partial(_first_step, threat))] + [Move(partial(_step, threat, 0))] * (steps - 1)
    # The windows between checkpoints shrink from 22% of the steps to 6%.
    window = max(int(0.22 * steps), 1)
    checkpoint = window
    checks: dict[int, Move] = {}
    while checkpoint < steps:
        if window not in checks:
            checks[window] = Move(partial(_step, threat, window))
        moves[checkpoint] = checks[window]
        window = max(window - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        checkpoint += window
    start = partial(_start, threat, random_start)
    return Search(start, [*moves, Move(record, gradient=0)], keeps_best=True)


@replaceable
class _State(NamedTuple):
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


def _start(threat: ThreatModel, random_start: bool, x: Tensor, key: Key) -> _State:
    z = threat.stretch(threat.noise_like(key, x), x) if random_start else threat.clamp_to_box(x)
    zero = x.new_zeros(x.shape[0])
    return _State(
        region=threat.region_of(x),
        point=z,
        previous=z,
        best=z,
        best_direction=z,  # The first step replaces it.
        best_loss=lowest_loss(x),
        fooled=none_fooled(x),
        step_size=per_row(zero, x) + 2 * threat.radius_for(x),
        last_loss=zero,  # The authors compare the first iterate with 0. Their results rest on that.
        rises=zero,
        to_beat=lowest_loss(x),
    )


def _first_step(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    """A step without momentum."""
    z, direction = state.point, threat.ascend(reading.grad)
    return state._replace(
        point=threat.project_onto(torch.addcmul(z, state.step_size, direction), state.region),
        best_direction=direction,
        best_loss=reading.loss,
        fooled=state.fooled if reading.fooled is None else reading.fooled,
    )


def _step(threat: ThreatModel, window: int, state: _State, reading: Reading) -> _State:
    """Record a reading, apply the checkpoint that ends `window` iterations (if not 0), and step."""
    z, direction = state.point, threat.ascend(reading.grad)
    better, fooled = improves(reading, state.best_loss, state.fooled)
    best = where_rows(better, z, state.best)
    best_direction = where_rows(better, direction, state.best_direction)
    best_loss = torch.where(better, reading.loss, state.best_loss)
    rises = state.rises + (reading.loss > state.last_loss)

    step_size, to_beat = state.step_size, state.to_beat
    if window:
        stalled = (rises <= 0.75 * window) | (best_loss <= to_beat)
        z = where_rows(stalled, best, z)
        direction = where_rows(stalled, best_direction, direction)
        step_size = where_rows(stalled, step_size / 2, step_size)
        rises = torch.zeros_like(rises)
        to_beat = best_loss.masked_fill(stalled, -math.inf)

    ahead = threat.project_onto(torch.addcmul(z, step_size, direction), state.region)
    with_momentum = torch.add(torch.lerp(z, ahead, 0.75), z - state.previous, alpha=0.25)
    return _State(
        region=state.region,
        point=threat.project_onto(with_momentum, state.region),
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
