"""HopSkipJump (Chen, Jordan and Wainwright 2020), which reads only whether a point fools the model.

From a point on the boundary, it estimates the boundary's normal by the verdicts on random
neighbours, steps along that, and bisects back to the boundary. It departs from the paper in four
ways. It begins at the nearest known image that reaches the goal. It makes more rounds, with fewer
neighbours in each. The neighbours' centre follows the boundary, so that half of them fool. And on
large images their noise is smooth (Li et al. 2020).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import random
from ..errors import InputError
from ..rows import TINY, per_row, where_rows
from ..searches import Move, Reading, Search, none_fooled
from ..threats import ThreatModel, widest_radius
from ..tree.types import Key
from .budget import Budget

_RANDOM_STARTS = 12
_BISECTIONS = 10
_NEIGHBOURS = 20  # In the first round. They grow with the square root of the round's number.
_NOISE = 0.2  # The length of a neighbour's noise, as a share of the perturbation's.
_LEAST_NOISE = 0.5 / 255  # In a pixel, so that a model which rounds its input sees it.
_FOLLOWING = 0.002  # The share of the perturbation by which a verdict moves the centre.
_FINEST_GRID = 56


class _State(NamedTuple):
    x: Tensor
    key: Key
    point: Tensor
    best: Tensor  # The nearest point that fooled the model, or else the clean image.
    best_size: Tensor
    fooled: Tensor  # Whether that lies within the threat model.
    boundary: Tensor  # Where the walk stands. It fools the model, once anything has.
    rounds: Tensor
    # The bisection, between radii to which `far` is projected. `high` is ∞ until one has fooled.
    far: Tensor
    low: Tensor
    high: Tensor
    # The neighbours: the sums of their noise, of their verdicts (±1), and of the products.
    noise: Tensor
    noise_sum: Tensor
    verdict_sum: Tensor
    product_sum: Tensor
    neighbours: Tensor


def hop_skip_jump_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    if threat.order not in (2, math.inf):
        raise InputError(f"HopSkipJump is an attack under l2 and linf, not under {threat.norm}.")
    walk = _Walk(threat, budget)
    known_start = walk.move(walk.hear_start, walk.known_start)
    random_start = walk.move(walk.hear_start, walk.random_start)
    first_bisection = walk.move(walk.hear_start, walk.begin_bisection)
    bisection = walk.move(walk.hear_bisection, walk.bisect)
    first_neighbour = walk.move(walk.hear_bisection, walk.begin_round)
    neighbour = walk.move(walk.hear_neighbour, walk.neighbour)
    step = walk.move(walk.hear_neighbour, walk.step)

    moves = [known_start] if budget.known is not None else []
    moves += [random_start] * _RANDOM_STARTS + [first_bisection] + [bisection] * _BISECTIONS
    rounds = 0
    while len(moves) < budget.steps:
        rounds += 1
        neighbours = round(_NEIGHBOURS * math.sqrt(rounds))
        moves += [first_neighbour] + [neighbour] * neighbours + [step] + [bisection] * _BISECTIONS
    return Search(walk.start, moves[: budget.steps], keeps_best=True)


class _Walk:
    """The parts of a move: `hear_…` takes in a verdict, and the others choose the next point."""

    def __init__(self, threat: ThreatModel, budget: Budget) -> None:
        self.threat = threat
        self.budget = budget

    def start(self, x: Tensor, key: Key) -> _State:
        zero, zeros = x.new_zeros(len(x)), torch.zeros_like(x)
        state = _State(
            x=x,
            key=key,
            point=x,
            best=x,
            best_size=zero + math.inf,
            fooled=none_fooled(x),
            boundary=x,
            rounds=zero,
            far=x,
            low=zero,
            high=zero,
            noise=zeros,
            noise_sum=zeros,
            verdict_sum=zero,
            product_sum=zeros,
            neighbours=zero,
        )
        return self.random_start(state)

    def move(self, hear: Callable[..., _State], choose: Callable[..., _State]) -> Move:
        return Move(partial(self._update, hear, choose), gradient=0)

    def _update(
        self,
        hear: Callable[..., _State],
        choose: Callable[..., _State],
        state: _State,
        reading: Reading,
    ) -> _State:
        fooled, delta = reading.fooled, state.point - state.x
        assert fooled is not None
        size = self.threat.size(delta)
        nearer = fooled & (size < state.best_size) & ~state.fooled
        arrived = nearer & (self.threat.relative_size(delta) <= 1) & self.budget.stops
        state = state._replace(
            best=where_rows(nearer, state.point, state.best),
            best_size=torch.where(nearer, size, state.best_size),
            fooled=state.fooled | arrived,
            key=random.fold(state.key, 1),
        )
        return choose(hear(state, fooled), reading.y)

    def hear_start(self, state: _State, fooled: Tensor) -> _State:
        return state._replace(boundary=state.best)

    def known_start(self, state: _State, y: Tensor) -> _State:
        """The nearest known image whose outputs would break the example."""
        assert self.budget.known is not None
        images, outputs = self.budget.known
        broken = [self.budget.goal.broken(row.expand(len(y), -1), y) for row in outputs]
        distances = torch.cdist(state.x.flatten(1), images.flatten(1))
        distances = torch.where(torch.stack(broken, 1), distances, math.inf)
        return state._replace(point=images[distances.argmin(1)])

    def random_start(self, state: _State, y: Tensor | None = None) -> _State:
        """Noise over the whole box, brought nearer than the best start so far."""
        x = state.x
        width = widest_radius(self.threat, x) / self.threat.size(torch.ones_like(x))
        noise = self.threat.clamp_to_box(x + per_row(width, x) * self._draw(state))
        return state._replace(point=self._within(0.7 * state.best_size, noise, x))

    def begin_bisection(self, state: _State, y: Tensor) -> _State:
        size = self.threat.size(state.boundary - state.x)
        return self.bisect(state._replace(far=state.boundary, high=size), y)

    def hear_bisection(self, state: _State, fooled: Tensor) -> _State:
        """Until a step has fooled the model, it is halved."""
        radius = self.threat.size(state.point - state.x)
        stepping = state.high.isinf()
        return state._replace(
            boundary=where_rows(fooled, state.point, state.boundary),
            far=where_rows(stepping & ~fooled, state.far.lerp(state.boundary, 0.5), state.far),
            low=torch.where(stepping | fooled, state.low, radius),
            high=torch.where(fooled, radius, state.high),
        )

    def bisect(self, state: _State, y: Tensor) -> _State:
        return state._replace(point=self._within((state.low + state.high) / 2, state.far, state.x))

    def begin_round(self, state: _State, y: Tensor) -> _State:
        zero, zeros = torch.zeros_like(state.neighbours), torch.zeros_like(state.x)
        state = state._replace(
            rounds=state.rounds + 1,
            noise_sum=zeros,
            verdict_sum=zero,
            product_sum=zeros,
            neighbours=zero,
        )
        return self.neighbour(state, y)

    def neighbour(self, state: _State, y: Tensor) -> _State:
        x, delta = state.x, state.boundary - state.x
        centre = x + per_row(1 - _FOLLOWING * state.verdict_sum, x) * delta
        spread = (_NOISE * delta.flatten(1).square().mean(1).sqrt()).clamp_min(_LEAST_NOISE)
        point = self.threat.clamp_to_box(centre + per_row(spread, x) * self._draw(state))
        return state._replace(point=point, noise=point - self.threat.clamp_to_box(centre))

    def hear_neighbour(self, state: _State, fooled: Tensor) -> _State:
        verdict = torch.where(fooled, 1.0, -1.0)
        return state._replace(
            noise_sum=state.noise_sum + state.noise,
            verdict_sum=state.verdict_sum + verdict,
            product_sum=state.product_sum + per_row(verdict, state.x) * state.noise,
            neighbours=state.neighbours + 1,
        )

    def step(self, state: _State, y: Tensor) -> _State:
        """Go along the covariance of the noise with the verdicts, which estimates the normal."""
        x, threat = state.x, self.threat
        normal = (
            state.product_sum - per_row(state.verdict_sum / state.neighbours, x) * state.noise_sum
        )
        size = threat.size(state.boundary - x)
        length = per_row(size / state.rounds.sqrt(), x)
        far = threat.clamp_to_box(state.boundary + length * threat.ascend(normal))
        # With no start yet, the step is a further try at one.
        far = where_rows(state.best_size.isinf(), self.random_start(state).point, far)
        infinite = torch.full_like(size, math.inf)
        return state._replace(point=far, far=far, low=size / 2, high=infinite)

    def _within(self, radius: Tensor, z: Tensor, x: Tensor) -> Tensor:
        """The point nearest to `z` within this radius, which may be infinite."""
        radius = per_row(radius, x)
        if self.threat.order == 2:
            return x.lerp(z, (radius / per_row(self.threat.size(z - x) + TINY, x)).clamp_max(1))
        return z.clamp(x - radius, x + radius)

    def _draw(self, state: _State) -> Tensor:
        """Uniform noise of variance 1, which on large images is drawn on a coarser grid."""
        x, key, limit = state.x, random.fold(state.key, 0), math.sqrt(3)
        if x.ndim != 4 or max(x.shape[2:]) <= _FINEST_GRID:
            return random.uniform(key, x.shape[1:], -limit, limit)
        grid = [min(side, _FINEST_GRID) for side in x.shape[2:]]
        return F.interpolate(random.uniform(key, (x.shape[1], *grid), -limit, limit), x.shape[2:])
