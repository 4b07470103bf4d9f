"""An annealed search for the highest loss within a radius.

APGD climbs the nearest peak and stays there. This search can leave a poor peak, because it begins
hot: with long steps, with noise in its momentum, and with a softened gradient. With h falling from
1 to 0 and g the gradient over its mean magnitude, a step is

    v ← v/2 + g + h²·noise        z ← project(z + ε·(2h³ + 0.003)·ascend(v))

Under L1 it follows v itself, and the projection makes it sparse.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from ..errors import check_range
from ..rows import finite_part, per_row, row_axes, row_max
from ..searches import Move, Reading, Search, State, lowest_loss, none_fooled, record
from ..threats import Region, ThreatModel, box_bounds
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from ._greedy import greedy_search
from .budget import Budget

LAST_STEP = 0.003
"""The length of a step once the search is cold, in radii."""

_MOMENTUM = 0.5
_NOISY_STEPS = 100  # A shorter search has less noise, as it has no time to recover.
_SOFTENING_LEVELS = 8
_LAST_SOFTENING = 1e-3
_BYTE_DEVIATION = 73.9  # The standard deviation of a random byte.


class _Hot(NamedTuple):
    """The settings at the start: the step in radii, the noise, and the width of the softening."""

    step: float
    noise: float
    softening: float


_DENSE = _Hot(step=2.0, noise=1.0, softening=0.2)
_SPARSE = _Hot(step=30.0, noise=3.0, softening=2.0)


@replaceable
class Motion(NamedTuple):
    """What an annealed search carries from one step to the next."""

    key: Key
    velocity: Tensor
    heat: Tensor
    cooling: Tensor  # What the heat loses in a step.
    noise_scale: Tensor  # Some peaks need more noise than others, so each run draws its own.


@replaceable
class _State(NamedTuple):
    region: Region
    motion: Motion
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def anneal(threat: ThreatModel, *, steps: int) -> Search:
    """A search that begins with long, noisy steps and a softened gradient, and then cools.

    In a few steps it finds much that PGD misses where gradients mislead, as on a model that has
    overfitted to one step. Under L0 and patches it is the greedy attack, which cools likewise.
    """
    check_range("steps", steps, at_least=1)
    return greedy_search(threat, steps) if threat.chooses_positions else _search(threat, steps)


def anneal_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    return _search(threat, budget.steps)


def _search(threat: ThreatModel, steps: int) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        now, later = random.split(key)
        z = threat.sample(now, x)
        motion = at_rest(x, later, steps)
        return _State(threat.region_of(x), motion, z, z, lowest_loss(x), none_fooled(x))

    moves = softened_moves(threat, partial(_climb, threat), steps)
    return Search(start, [*moves, Move(record, gradient=0)], keeps_best=True)


def _climb(threat: ThreatModel, state: _State, reading: Reading) -> _State:
    step, motion = next_step(threat, state.motion, reading.grad, LAST_STEP)
    point = threat.project_onto(state.point + step, state.region)
    return record(state, reading)._replace(motion=motion, point=point)


def softened_moves(
    threat: ThreatModel, update: Callable[[State, Reading], State], steps: int
) -> list[Move]:
    """Moves whose softening narrows geometrically, in a few levels so that each can be captured."""
    first = (_SPARSE if threat.sparse else _DENSE).softening
    levels = []
    for level in range(_SOFTENING_LEVELS):
        width = first * (_LAST_SOFTENING / first) ** (level / (_SOFTENING_LEVELS - 1))
        levels.append(Move(update, softening=width))
    return [levels[step * _SOFTENING_LEVELS // steps] for step in range(steps)]


def at_rest(x: Tensor, key: Key, steps: int) -> Motion:
    """The motion at the start of a search of this many steps."""
    now, later = random.split(key)
    heat = per_row(x.new_ones(len(x)), x)
    drawn = per_row(0.7 * 5 ** random.uniform(now), x).to(x.dtype)  # From 0.7 to 3.5.
    return Motion(
        key=later,
        velocity=torch.zeros_like(x),
        heat=heat,
        cooling=heat / steps,
        noise_scale=drawn * min(steps / _NOISY_STEPS, 1),
    )


def next_step(
    threat: ThreatModel, motion: Motion, grad: Tensor, last_step: float
) -> tuple[Tensor, Motion]:
    """The next step, and the motion after it."""
    hot = _SPARSE if threat.sparse else _DENSE
    heat, radius = motion.heat, threat.radius_for(grad)
    grad = finite_part(grad)
    pull = grad / grad.abs().mean(row_axes(grad), keepdim=True).clamp_min(1e-37)
    noise_scale = hot.noise * motion.noise_scale * heat**2
    velocity = pull.add(motion.velocity, alpha=_MOMENTUM)
    velocity = velocity.addcmul(noise_scale, _noise(motion.key, grad))

    length = (hot.step * heat**3 + last_step) * radius
    if threat.sparse:  # No pixel can move further than the box is wide.
        low, high = box_bounds(threat, grad)
        scale = (radius / (high - low) + torch.zeros_like(heat)).clamp_min(1)
        step = velocity * (length / (scale * row_max(velocity.abs())).clamp_min(1e-30))
    else:
        step = length * threat.ascend(velocity)
    key = random.fold(motion.key, 0)
    return step, motion._replace(key=key, velocity=velocity, heat=heat - motion.cooling)


def _noise(key: Key, like: Tensor) -> Tensor:
    """Uniform noise of unit variance. Hashing is the cost, so each byte of a key is one draw."""
    count = math.prod(like.shape[1:])
    numbers = torch.arange(1, (count + 7) // 8 + 1, device=key.device)
    draws = random.fold(key[:, None], numbers).view(torch.int8)[:, :count]
    return ((draws.to(like.dtype) + 0.5) / _BYTE_DEVIATION).view(like.shape)
