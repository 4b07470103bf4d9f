"""The forward pass, which gives each node a range: by intervals alone, or tightened by CROWN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals.tracing import is_plain_eager
from ._backward import Bounds, lower_bound
from ._graph import Network
from ._interval import Interval
from ._region import Region
from ._rule import ROUNDOFF, Linear, Nonlinear
from ._tiles import Tile, tiles

Clock = Callable[[], bool]
"""Says whether the time has run out."""


def never() -> bool:
    return False


def intervals(network: Network, region: Region, *, rounding: bool = False) -> Bounds:
    """Interval bounds (Gowal et al. 2018), at the cost of about two passes.

    Args:
        rounding: Also cover the rounding of a float32 model. This needs a network in float64.
    """
    bounds, balls = _start(network, region, rounding)
    for _ in network[1:]:
        bounds, balls = _advance(bounds, balls, rounding)
    return bounds


def crown(
    network: Network, region: Region, *, rounding: bool = False, out_of_time: Clock = never
) -> Bounds:
    """Intervals, where backward passes tighten the input of each nonlinear node in turn.

    Args:
        rounding: Also cover the rounding of a float32 model. This needs a network in float64.
        out_of_time: It is asked before each chunk. Entries that are left keep their intervals.
    """
    bounds, balls = _start(network, region, rounding)
    for index, (rule, inputs, _) in enumerate(network[1:], 1):
        if isinstance(rule, Nonlinear):
            values, (source,) = list(bounds.values), inputs
            if _can_tighten(bounds, source):
                unstable = rule.is_unstable(values[source])
                values[source] = _tightened(bounds, source, unstable, out_of_time)
            steps = {**bounds.steps, index: rule.relax(values[source])}
            bounds = bounds._replace(values=tuple(values), steps=steps)
        bounds, balls = _advance(bounds, balls, rounding)
    return bounds


def chunk_size(cost: int, device: torch.device) -> int:
    """How many things to take at once, if each needs `cost` numbers. A CPU's should stay cached."""
    return max(1, 2 ** (19 if device.type == "cpu" else 24) // cost)


def rows_per_chunk(bounds: Bounds, start: int) -> int:
    x = bounds.region.centre
    widest = max(math.prod(node.shape) for node in bounds.network[: start + 1])
    return chunk_size(len(x) * widest, x.device)


class _Ball(NamedTuple):
    """The values a + √squares·d, for any a in `around` and any d of L2 norm at most 1.

    The image's ball keeps this form through normalisation. The first layer then reaches as far as
    the L2 norm of a row of its matrix, where a box would reach as far as the L1 norm.
    """

    around: Interval
    squares: Tensor


def _start(network: Network, region: Region, rounding: bool) -> tuple[Bounds, dict[int, _Ball]]:
    # An image that was clipped to the ball in float32 may lie just outside it.
    slack = 4 * ROUNDOFF * region.box.magnitude if rounding else None
    bounds = Bounds(network, region, (region.box.widened(slack),), (slack,), {})
    if region.radius is None:
        return bounds, {}
    x = region.centre
    squares = region.radius.square().reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
    return bounds, {0: _Ball(Interval(x, torch.zeros_like(x)).widened(slack), squares)}


def _advance(
    bounds: Bounds, balls: dict[int, _Ball], rounding: bool
) -> tuple[Bounds, dict[int, _Ball]]:
    """Add the range of the next node."""
    index = len(bounds.values)
    rule, inputs, shape = bounds.network[index]
    ranges = [bounds.values[i] for i in inputs]
    exact = rule.interval(*ranges)
    slack = rule.slack(ranges, exact) if rounding else None
    value = exact.widened(slack)
    if isinstance(rule, Linear) and len(inputs) == 1 and inputs[0] in balls:
        around = rule.interval(balls[inputs[0]].around).widened(slack)
        squares = rule.times(torch.square, balls[inputs[0]].squares).expand_as(around.centre)
        reach = (squares + torch.finfo(squares.dtype).tiny).sqrt()  # Its gradient stays finite.
        value = value.intersection(around.widened(reach))
        if rule.one_to_one(bounds.network[inputs[0]].shape, shape):
            balls = {**balls, index: _Ball(around, squares)}
    return bounds._replace(values=(*bounds.values, value), slack=(*bounds.slack, slack)), balls


def _can_tighten(bounds: Bounds, index: int) -> bool:
    """Not an activation's own output, nor the first layer over a box, where intervals are exact."""
    network, layers = bounds.network, 0
    if isinstance(network[index].rule, Nonlinear):
        return False
    while index:
        rule, inputs, shape = network[index]
        if len(inputs) > 1 or isinstance(rule, Nonlinear):
            return True
        index = inputs[0]
        if not rule.one_to_one(network[index].shape, shape):
            layers += 1
    return layers > (1 if bounds.region.radius is None else 0)


def _tightened(bounds: Bounds, index: int, unstable: Tensor, out_of_time: Clock) -> Interval:
    """The range of a node, with a backward pass for each end of each unstable entry."""
    known = bounds.values[index]
    low, high = (end.reshape(len(end), -1) for end in (known.low, known.high))
    for part, inner, outer in _chunks(bounds, index, unstable.reshape(low.shape)):
        if out_of_time():
            break
        shape = part.network[index].shape
        picks = (inner[..., None] == torch.arange(math.prod(shape), device=low.device)).to(low)
        rows = torch.cat([picks, -picks], 1).reshape(len(picks), -1, *shape)
        least, negated_most = lower_bound(part, rows, index).chunk(2, 1)
        low, high = low.scatter(1, outer, least), high.scatter(1, outer, -negated_most)
    low = torch.where(unstable, low.reshape_as(unstable).maximum(known.low), known.low)
    high = torch.where(unstable, high.reshape_as(unstable).minimum(known.high), known.high)
    return Interval.between(low, high)


def _chunks(bounds: Bounds, index: int, unstable: Tensor) -> Iterator[Tile]:
    """Parts of tiles, with positions (N×R) that cover the unstable entries of each image."""
    for part, inner, outer in tiles(bounds, index):
        wanted = unstable[:, outer]
        # Under vmap and compile no shape may depend on values, so stable entries are computed too.
        count = int(wanted.sum(1).max()) if is_plain_eager() else len(outer)
        order = wanted.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        size = max(1, rows_per_chunk(part, index) // 2)
        for first in range(0, count, size):
            some = order[:, first : first + size]
            yield Tile(part, inner[some], outer[some])
