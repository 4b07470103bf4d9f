"""The rules of activations and of max pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._interval import Interval, dot
from ._rule import ROUNDOFF, Entrywise, Nonlinear, Sliding, Step, unless_overflowing

_CELLS = 16  # An activation is compared with a line at the ends of this many equal cells.

Windows = Callable[[int, Tensor], Tensor]
"""From an axis's length and the outputs' numbers (a column), to the positions that each pools.

Positions may be repeated, and those outside the axis are padding.
"""


class Lines(NamedTuple):
    """For each entry, a line below an activation and a line above it. Calling it is its `Step`."""

    lower_slope: Tensor
    lower_intercept: Tensor
    upper_slope: Tensor
    upper_intercept: Tensor

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        positive, negative = rows.clamp(min=0), rows.clamp(max=0)
        constant = dot(positive, self.lower_intercept) + dot(negative, self.upper_intercept)
        below = positive * self.lower_slope[:, None]
        return torch.addcmul(below, negative, self.upper_slope[:, None]), constant


class Relu(Nonlinear):
    """Above it lies the chord, and below it 0 or x, whichever is closer (Zhang et al. 2018)."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def interval(self, *inputs: Interval) -> Interval:
        return Interval.between(inputs[0].low.relu(), inputs[0].high.relu())

    def relax(self, x: Interval) -> Lines:
        low, high = x.low.clamp(max=0), x.high.clamp(min=0)
        chord = _slope(high, high - low)
        return Lines((high > -low).to(low.dtype), torch.zeros_like(low), chord, -low * chord)

    def is_unstable(self, x: Interval) -> Tensor:
        return x.centre.abs() < x.radius


class Activation(Nonlinear):
    """Any other function of each entry.

    Args:
        corners: Where it has a kink or turns. Between them it is smooth and monotone.
        curvature: A bound on the size of its second derivative there.
        unit: The size of the constants in its formula, which are rounded too.
    """

    def __init__(
        self,
        function: Entrywise,
        *,
        corners: Sequence[float] = (),
        curvature: float = 0.0,
        unit: float = 1.0,
    ) -> None:
        self.function, self.corners, self.curvature, self.unit = function, corners, curvature, unit

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def interval(self, *inputs: Interval) -> Interval:
        x = inputs[0]
        values = self.function(torch.stack([x.low, x.high, *self._corners_within(x)]))
        return Interval.between(values.amin(0), values.amax(0))

    def relax(self, x: Interval) -> Lines:
        """On each side the best at the centre of three lines: level, the chord and the tangent.

        Each is shifted until it clears the function at every corner and on a grid. Between two
        such points that are h apart, the function strays from straight by at most curvature·h²/8.
        """
        cell = 2 * x.radius / _CELLS
        grid = [x.low + i * cell for i in range(_CELLS + 1)]
        points = torch.stack([*grid, *self._corners_within(x)])
        values, stray = self.function(points), self.curvature * cell.square() / 8
        chord = _slope(values[_CELLS] - values[0], _CELLS * cell)
        tangent = _slope(values[_CELLS // 2 + 1] - values[_CELLS // 2 - 1], 2 * cell)

        level = self.interval(x)
        below, above = level.low, level.high  # The heights of the best lines, at the centre.
        lower_slope = upper_slope = torch.zeros_like(cell)
        for slope in (chord, tangent):
            heights = values - slope * (points - x.centre)
            lowest, highest = heights.amin(0) - stray, heights.amax(0) + stray
            lower_slope = torch.where(lowest >= below, slope, lower_slope)
            upper_slope = torch.where(highest <= above, slope, upper_slope)
            below, above = below.maximum(lowest), above.minimum(highest)
        return Lines(
            lower_slope, below - lower_slope * x.centre, upper_slope, above - upper_slope * x.centre
        )

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        """Libraries compute exp, log and tanh to within a few roundings, and this allows 32."""
        size = inputs[0].magnitude + output.magnitude + self.unit
        return unless_overflowing(32 * ROUNDOFF * size, size)

    def is_unstable(self, x: Interval) -> Tensor:
        if self.curvature or not self.corners:
            return x.radius > 0
        return torch.stack([(x.centre - at).abs() < x.radius for at in self.corners]).any(0)

    def _corners_within(self, x: Interval) -> list[Tensor]:
        return [x.low.clamp(min=at).minimum(x.high) for at in self.corners]


class MaxPool(Nonlinear):
    """`function` takes the largest entry of each window, over the last two axes."""

    def __init__(
        self, function: Entrywise, windows: tuple[Windows, Windows], sliding: Sliding | None = None
    ) -> None:
        self.function, self.windows, self._sliding = function, windows, sliding

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def interval(self, *inputs: Interval) -> Interval:
        return Interval.between(self.function(inputs[0].low), self.function(inputs[0].high))

    def relax(self, x: Interval) -> Step:
        """Below it lies any one entry. Above it lies the chord of max(leader, rest).

        The leader is the entry that can be highest, and `rest` is the most that another can be.
        Both bounds are exact if the leader always wins.
        """
        pooled = self.function(x.centre)
        index = self._index(x.centre, pooled)
        lows, highs = x.low.flatten(-2), x.high.flatten(-2)

        def largest(values: Tensor) -> Tensor:
            outputs = torch.arange(len(index), device=index.device)
            return index[outputs, values[..., index].argmax(-1)]

        likeliest, leader = largest(lows + highs), largest(highs)
        low, high = lows.gather(-1, leader), highs.gather(-1, leader)
        rest = torch.where(index == leader[..., None], -torch.inf, highs[..., index]).amax(-1)
        floor = rest.maximum(low)
        slope = _slope(high - floor, high - low)

        def step(rows: Tensor) -> tuple[Tensor, Tensor]:
            rows = rows.reshape(*rows.shape[:2], *low.shape[1:])
            positive, negative = rows.clamp(min=0), rows.clamp(max=0)
            result = rows.new_zeros(*rows.shape[:-1], lows.shape[-1])
            result = result.scatter_add(-1, likeliest[:, None].expand_as(rows), positive)
            above = negative * slope[:, None]
            result = result.scatter_add(-1, leader[:, None].expand_as(rows), above)
            return result.unflatten(-1, x.centre.shape[-2:]), dot(negative, floor - slope * low)

        return step

    def sliding(self) -> Sliding | None:
        return self._sliding

    def _index(self, x: Tensor, pooled: Tensor) -> Tensor:
        """For each output, the positions of its window in the flattened map."""
        counts = pooled.shape[-2:] if pooled.ndim == x.ndim else (1, 1)
        axes = []
        for windows, length, count in zip(self.windows, x.shape[-2:], counts, strict=True):
            positions = windows(length, torch.arange(count, device=x.device)[:, None])
            inside = (positions >= 0) & (positions < length)
            last_inside = (positions * inside).amax(1, keepdim=True)
            axes.append(torch.where(inside, positions, last_inside))
        rows, columns = axes
        index = rows[:, None, :, None] * x.shape[-1] + columns[None, :, None, :]
        return index.flatten(2).flatten(0, 1)


def _slope(rise: Tensor, run: Tensor) -> Tensor:
    return rise / torch.where(run > 0, run, 1)
