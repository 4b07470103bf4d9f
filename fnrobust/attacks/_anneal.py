"""An annealed search for the highest loss within a radius.

APGD climbs the nearest peak and stays there. This search can leave a poor peak, because it begins
hot: with long steps, with noise in its momentum, and with a softened gradient. With h falling from
1 to 0 and g the gradient over its mean magnitude, a step is

    v ← v/2 + g + h²·noise        z ← project(z + ε·(step·h^power + 0.003)·ascend(v))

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
_BYTE_DEVIATION = 73.9  # The standard deviation of a random byte.


class Schedule(NamedTuple):
    """How a search cools.

    Attributes:
        step: The length of the first step, in radii.
        power: Steps shorten as this power of the heat.
        noise: At the start, beside a gradient of mean magnitude 1.
        softenings: The widths that it goes through. They are few, so that each can be captured.
    """

    step: float
    power: float
    noise: float
    softenings: tuple[float, ...]


class Schedules(NamedTuple):
    """A schedule for dense threat models, and one for sparse ones."""

    dense: Schedule
    sparse: Schedule

    def under(self, threat: ThreatModel) -> Schedule:
        return self.sparse if threat.sparse else self.dense


def _geometric(first: float, last: float) -> tuple[float, ...]:
    return tuple(first * (last / first) ** (level / 7) for level in range(8))


_SPARSE = Schedule(step=30.0, power=3, noise=3.0, softenings=_geometric(2.0, 1e-3))
_SLOW = Schedule(1.0, 1.5, 1.5, softenings=(0.15, 0.1, 0.07, 0.04, 0.02, 0.008, 0.002, 2e-4))

QUICK = Schedules(Schedule(2.0, 3, 1.0, _geometric(0.2, 1e-3)), _SPARSE)
"""For runs of a few steps, and for a radius that changes on the way."""

SLOW = Schedules(_SLOW, _SPARSE)
"""For the highest peak."""

WIDE = Schedules(
    _SLOW._replace(noise=1.0, softenings=_geometric(0.5, 0.02)),
    _SPARSE._replace(softenings=_geometric(2.0, 0.05)),
)
"""For a model that is flat within the ball. It feels ReLUs that only switch on far outside."""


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
    if threat.chooses_positions:
        return greedy_search(threat, steps)
    return _search(threat, steps, QUICK.under(threat))


def anneal_for_evaluation(schedules: Schedules, threat: ThreatModel, budget: Budget) -> Search:
    return _search(threat, budget.steps, schedules.under(threat))


def _search(threat: ThreatModel, steps: int, schedule: Schedule) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        now, later = random.split(key)
        z = threat.sample(now, x)
        motion = at_rest(x, later, steps)
        return _State(threat.region_of(x), motion, z, z, lowest_loss(x), none_fooled(x))

    moves = softened_moves(schedule, partial(_climb, threat, schedule), steps)
    return Search(start, [*moves, Move(record, gradient=0)], keeps_best=True)


def _climb(threat: ThreatModel, schedule: Schedule, state: _State, reading: Reading) -> _State:
    step, motion = next_step(threat, schedule, state.motion, reading.grad, LAST_STEP)
    point = threat.project_onto(state.point + step, state.region)
    return record(state, reading)._replace(motion=motion, point=point)


def softened_moves(
    schedule: Schedule, update: Callable[[State, Reading], State], steps: int
) -> list[Move]:
    """Moves whose softening narrows, in levels of equal length."""
    levels = [Move(update, softening=width) for width in schedule.softenings]
    return [levels[step * len(levels) // steps] for step in range(steps)]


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
    threat: ThreatModel, schedule: Schedule, motion: Motion, grad: Tensor, last_step: float
) -> tuple[Tensor, Motion]:
    """The next step, and the motion after it."""
    heat, radius = motion.heat, threat.radius_for(grad)
    grad = finite_part(grad)
    pull = grad / grad.abs().mean(row_axes(grad), keepdim=True).clamp_min(1e-37)
    noise_scale = schedule.noise * motion.noise_scale * heat**2
    velocity = pull.add(motion.velocity, alpha=_MOMENTUM)
    velocity = velocity.addcmul(noise_scale, _noise(motion.key, grad))

    length = (schedule.step * heat**schedule.power + last_step) * radius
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
