"""An annealed search for the smallest radius that fools the model.

It anneals in a ball whose radius follows Newton's method, to where the margin is just above 0.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..goals import Goal
from ..rows import finite_part, per_row, where_rows
from ..searches import Move, Reading, Search, none_fooled
from ..threats import L0, ThreatModel, box_bounds, defines, widest_radius
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._anneal import LAST_STEP, QUICK, Motion, at_rest, next_step, softened_moves
from ._sigma_zero import sigma_zero
from .budget import Budget

# Under L1, short steps leave the move spread over pixels that are almost as good as the best.
_LAST_SPARSE_STEP = 1.0


@replaceable
class _State(NamedTuple):
    x: Tensor
    motion: Motion
    radius: Tensor  # Zero until the first step.
    point: Tensor
    best: Tensor
    distance: Tensor  # Of the best point.
    fooled: Tensor  # Never true, since a point that fools does not end this search.


def nearest_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    """Its result is the nearest point seen that fools the model, or else the clean image."""
    is_norm = threat.order in (1, 2, math.inf) and defines(threat, "dual_size")
    if not (is_norm or isinstance(threat, L0)):
        raise InputError(
            f"Minimum radii can be found under linf, l2, l1 and l0, but not under {threat.norm}."
        )
    if isinstance(threat.eps, Tensor) and threat.eps.numel() > 1:
        raise InputError("Minimum radii need a threat model whose own radius is one number.")
    if isinstance(threat, L0):
        return sigma_zero(threat, budget.steps)

    def start(x: Tensor, key: Key) -> _State:
        return _State(
            x=x,
            motion=at_rest(x, key, budget.steps),
            radius=x.new_zeros(len(x)),
            point=x,
            best=x,
            distance=x.new_full((len(x),), math.inf),
            fooled=none_fooled(x),
        )

    approach = partial(_approach, threat, budget.goal)
    moves = softened_moves(QUICK.under(threat), approach, budget.steps)
    last = Move(partial(_keep_nearest, threat), gradient=0)
    return Search(start, [*moves, last], keeps_best=True)


def _keep_nearest(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    assert reading.fooled is not None
    distance = threat.size(state.point - state.x)
    nearer = reading.fooled & (distance < state.distance)
    return state._replace(
        best=where_rows(nearer, state.point, state.best),
        distance=torch.where(nearer, distance, state.distance),
    )


def _approach(threat: ThreatModel, goal: Goal, state: _State, reading: Reading) -> _State:
    state = _keep_nearest(threat, state, reading)
    x = state.x
    radius = _next_radius(threat, state, goal.margin(reading.logits, reading.y), reading.grad)
    ball = threat.with_radius(per_row(radius, x))
    last_step = _LAST_SPARSE_STEP if threat.sparse else LAST_STEP
    step, motion = next_step(ball, QUICK.under(threat), state.motion, reading.grad, last_step)
    growth = torch.where(state.radius > 0, radius / state.radius, 1.0).clamp_min(1)
    point = ball.project(torch.lerp(x, state.point, per_row(growth, x)) + step, x)
    return state._replace(motion=motion, radius=radius, point=point)


def _next_radius(threat: ThreatModel, state: _State, margin: Tensor, grad: Tensor) -> Tensor:
    """Half a step of Newton's method toward the radius at which the margin is zero."""
    z, radius = state.point, state.radius
    low, high = box_bounds(threat, z)
    can_move = torch.where(grad > 0, z < high, z > low)
    slope = threat.dual_size(finite_part(grad * can_move))
    change = (-margin / slope).nan_to_num(0.0)

    # The radius is led a little past the boundary, so that some of the points fool the model.
    heat = state.motion.heat.flatten()
    until_fooled = torch.where(state.distance.isinf(), 0.05 * (1 - heat), 0.0)
    lead = 1.0005 + 0.02 * heat**2 + until_fooled
    later = (lead * radius + 0.5 * change).clamp(0.7 * radius, 1.5 * radius)

    widest = widest_radius(threat, state.x)
    first = torch.where(change > 0, change, widest).clamp(1e-8 * widest, 0.05 * widest)
    return torch.where(radius > 0, later, first).minimum(widest)
