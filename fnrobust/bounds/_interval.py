"""A range for each entry of a tensor."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Interval(NamedTuple):
    """The tensors whose every entry is within `radius` of `centre`. Both are N×…."""

    centre: Tensor
    radius: Tensor

    @staticmethod
    def between(low: Tensor, high: Tensor) -> Interval:
        radius = (high - low) / 2
        return Interval(low + radius, radius)

    @property
    def low(self) -> Tensor:
        return self.centre - self.radius

    @property
    def high(self) -> Tensor:
        return self.centre + self.radius

    @property
    def magnitude(self) -> Tensor:
        """The largest absolute value of each entry."""
        return self.centre.abs() + self.radius

    def widened(self, by: Tensor | None) -> Interval:
        return self if by is None else Interval(self.centre, self.radius + by)

    def intersection(self, other: Interval) -> Interval:
        return Interval.between(self.low.maximum(other.low), self.high.minimum(other.high))

    def minimum(self, rows: Tensor) -> Tensor:
        """The least value (N×R) of each linear function in `rows` (N×R×…)."""
        return dot(rows, self.centre) - dot(rows.abs(), self.radius)


def dot(rows: Tensor, x: Tensor) -> Tensor:
    """The product (N×R) of each of `rows` (N×R×…) with `x`, which broadcasts to N×…."""
    examples, count, *shape = rows.shape
    column = x.expand(examples, *shape).reshape(examples, -1, 1)
    return (rows.reshape(examples, count, -1) @ column).squeeze(2)
