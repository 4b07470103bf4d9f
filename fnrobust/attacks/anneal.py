"""Annealed searches: for the highest loss within a radius, and for the smallest radius that fools.

APGD climbs the nearest peak and stays there. These searches can leave a poor peak, because they
begin hot: with long steps, with noise in their momentum, and with a softened gradient. With h
falling from 1 to 0 and g the gradient over its mean magnitude, a step is

    v ← v/2 + g + h²·noise        z ← project(z + ε·(2h³ + 0.003)·ascend(v))

Under L1 it follows v itself, and the projection makes it sparse.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._losses import margin
from .rows import axes, largest, pick, wide
from .score import Reading
from .search import Budget, Move, Search, record
from .soften import Softened
from .threat import Region, ThreatModel, bounds

_MOMENTUM, _LAST_STEP = 0.5, 0.003
# Under L1, short steps leave the move spread over pixels that are almost as good as the best.
_LAST_SPARSE_APPROACH = 1.0
_NOISY_STEPS = 100  # A shorter search has less noise, as it has no time to recover.
_LEVELS, _LAST_WIDTH = 8, 1e-3


class _Heat(NamedTuple):
    """The first step, noise and width of the softening."""

    step: float
    noise: float
    width: float


_DENSE, _SPARSE = _Heat(2.0, 1.0, 0.2), _Heat(30.0, 3.0, 2.0)


@replaceable
class _Motion(NamedTuple):
    key: Key
    velocity: Tensor
    heat: Tensor
    cooling: Tensor  # What the heat loses in a step.
    loudness: Tensor  # Of the noise. Some peaks need more than others, so each run draws its own.


@replaceable
class _Highest(NamedTuple):
    region: Region
    motion: _Motion
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


@replaceable
class _Nearest(NamedTuple):
    x: Tensor
    motion: _Motion
    radius: Tensor
    point: Tensor
    best: Tensor
    distance: Tensor  # Of the best point.
    fooled: Tensor  # Never true, since a point that fools does not end this search.


def anneal_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    def start(x: Tensor, key: Key) -> _Highest:
        now, later = random.split(key)
        z, lowest = threat.sample(now, x), x.new_full(x.shape[:1], -math.inf)
        motion = _at_rest(x, later, budget.steps)
        return _Highest(threat.region_of(x), motion, z, z, lowest, lowest > 0)

    moves = _moves(threat, partial(_climb, threat), budget.steps)
    return Search(start, [*moves, Move(record, 0)], keeps_best=True)


def nearest_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    """Anneal in a ball whose radius follows Newton's method, to where the margin is just above 0.

    The result is the nearest point seen that fools the model, or else the clean image.
    """
    if threat.order not in (1, 2, math.inf) or type(threat).dual_size is ThreatModel.dual_size:
        raise InputError(
            f"Minimum radii can be found under linf, l2 and l1, but not under {threat.norm}."
        )
    if isinstance(threat.eps, Tensor) and threat.eps.numel() > 1:
        raise InputError("Minimum radii need a threat model whose own radius is one number.")

    def start(x: Tensor, key: Key) -> _Nearest:
        zero = x.new_zeros(len(x))
        return _Nearest(x, _at_rest(x, key, budget.steps), zero, x, x, zero + math.inf, zero > 0)

    moves = _moves(threat, partial(_approach, threat), budget.steps)
    return Search(start, [*moves, Move(partial(_keep_nearest, threat), 0)], keeps_best=True)


def _moves(threat: ThreatModel, update: Callable[[Any, Reading], Any], steps: int) -> list[Move]:
    """The softening narrows geometrically, in a few levels so that each can be captured."""
    first = (_SPARSE if threat.sparse else _DENSE).width
    widths = [first * (_LAST_WIDTH / first) ** (i / (_LEVELS - 1)) for i in range(_LEVELS)]
    levels = [Move(update, 1, Softened(width)) for width in widths]  # type: ignore[arg-type]
    return [levels[step * _LEVELS // steps] for step in range(steps)]


def _at_rest(x: Tensor, key: Key, steps: int) -> _Motion:
    heat = wide(x.new_ones(len(x)), x)
    now, later = random.split(key)
    loudness = wide(0.7 * 5 ** random.uniform(now), x).to(x.dtype) * min(steps / _NOISY_STEPS, 1)
    return _Motion(later, torch.zeros_like(x), heat, heat / steps, loudness)


def _step(
    threat: ThreatModel, motion: _Motion, grad: Tensor, last: float = _LAST_STEP
) -> tuple[Tensor, _Motion]:
    """The next step, and the motion after it."""
    first, heat, radius = _SPARSE if threat.sparse else _DENSE, motion.heat, threat.radius_for(grad)
    grad = grad.nan_to_num(0.0, 0.0, 0.0)
    pull = grad / grad.abs().mean(axes(grad), keepdim=True).clamp_min(1e-37)
    loudness = first.noise * motion.loudness * heat**2
    velocity = pull.add(motion.velocity, alpha=_MOMENTUM).addcmul(
        loudness, _noise(motion.key, grad)
    )
    length = (first.step * heat**3 + last) * radius
    if threat.sparse:  # No pixel can move further than the box is wide.
        low, high = bounds(threat, grad)
        scale = (radius / (high - low) + torch.zeros_like(heat)).clamp_min(1)
        step = velocity * (length / (scale * largest(velocity.abs())).clamp_min(1e-30))
    else:
        step = length * threat.ascend(velocity)
    key = random.fold(motion.key, 0)
    return step, motion._replace(key=key, velocity=velocity, heat=heat - motion.cooling)


def _noise(key: Key, like: Tensor) -> Tensor:
    """Uniform noise of unit variance. Hashing is the cost, so each byte of a key is one draw."""
    count = math.prod(like.shape[1:])
    keys = random.fold(key[:, None], torch.arange(1, (count + 15) // 8, device=key.device))
    return ((keys.view(torch.int8)[:, :count].to(like.dtype) + 0.5) / 73.9).view(like.shape)


def _climb(threat: ThreatModel, state: _Highest, reading: Reading) -> _Highest:
    step, motion = _step(threat, state.motion, reading.grad)
    point = threat.project_onto(state.point + step, state.region)
    return record(state, reading)._replace(motion=motion, point=point)


def _keep_nearest(threat: ThreatModel, state: _Nearest, reading: Reading) -> _Nearest:
    assert reading.fooled is not None
    distance = threat.size(state.point - state.x)
    nearer = reading.fooled & (distance < state.distance)
    return state._replace(
        best=pick(nearer, state.point, state.best),
        distance=torch.where(nearer, distance, state.distance),
    )


def _approach(threat: ThreatModel, state: _Nearest, reading: Reading) -> _Nearest:
    state = _keep_nearest(threat, state, reading)
    x, z, grad, radius = state.x, state.point, reading.grad, state.radius
    low, high = bounds(threat, z)
    free = grad * torch.where(grad > 0, z < high, z > low)
    slope = threat.dual_size(free.nan_to_num(0.0, 0.0, 0.0))
    change = (-margin(reading.logits, reading.y) / slope).nan_to_num(0.0)
    widest, heat = threat.size(torch.zeros_like(x) + (high - low)), state.motion.heat.flatten()
    # The radius is led a little past the boundary, so that some of the points fool the model.
    lead = 1.0005 + 0.02 * heat**2 + 0.05 * (1 - heat) * state.distance.isinf()
    later = (lead * radius + 0.5 * change).clamp(0.7 * radius, 1.5 * radius)
    first = torch.where(change > 0, change, widest).clamp(1e-8 * widest, 0.05 * widest)
    radius = torch.where(radius > 0, later, first).minimum(widest)
    ball = threat.with_radius(wide(radius, x))
    last = _LAST_SPARSE_APPROACH if threat.sparse else _LAST_STEP
    step, motion = _step(ball, state.motion, grad, last)
    grown = torch.where(state.radius > 0, radius / state.radius, 1.0).clamp_min(1)
    point = ball.project(torch.lerp(x, z, wide(grown, x)) + step, x)
    return state._replace(motion=motion, radius=radius, point=point)
