"""What a bound needs to know of an operation, and how far float32 may stray from its result.

A float32 model computes the exact operation on its inputs, plus an error of at most `slack` in
each entry. Bounds treat those errors as further inputs that an attacker may choose.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ._interval import Interval

Shape = tuple[int, ...]
"""That of one example, without the batch's axis."""

Entrywise = Callable[[Tensor], Tensor]

ROUNDOFF = 1.01 * 2.0**-24
"""The relative error of one float32 operation, and a hundredth more for the bound's own float64."""

LARGEST = 1e15
"""Past this a value counts as having overflowed. Its inverse covers all that underflow loses."""


class Step(Protocol):
    """From rows on an operation's output (N×R×…), to rows on its input and a constant (N×R).

    For every input within the bounds: rows·output ≥ new rows·input + constant.
    """

    def __call__(self, rows: Tensor, /) -> tuple[Tensor, Tensor]: ...


class Sliding(NamedTuple):
    """How a window moves over a map, and the most by which it passes any edge."""

    stride: int = 1
    padding: int = 0


class Rule(ABC):
    """An operation with its weights. Its inputs and its output are batches, N×…."""

    @abstractmethod
    def __call__(self, *inputs: Tensor) -> Tensor:
        """The operation itself."""

    @abstractmethod
    def interval(self, *inputs: Interval) -> Interval:
        """The range of the exact output."""

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        """The most by which float32 can miss each exact output, or None if it never rounds."""
        return None

    def one_to_one(self, source: Shape, shape: Shape) -> bool:
        """Whether it only scales, shifts and moves entries, and uses none of them twice."""
        return False

    def sliding(self) -> Sliding | None:
        """Its window, if it treats all places of a map alike, and takes maps of any size."""
        return None


class Linear(Rule):
    """A matrix times the inputs, plus an offset.

    Attributes:
        offset: It broadcasts against the output.
        roundings: How often one product may be rounded before it is added to the others.
    """

    offset: Tensor | None
    roundings: ClassVar[int] = 1

    @abstractmethod
    def times(self, entries: Entrywise, *inputs: Tensor) -> Tensor:
        """The matrix times the inputs, with `entries` applied to it. That must keep 0 and 1."""

    @abstractmethod
    def transposed(self, rows: Tensor, *sources: Shape) -> tuple[Tensor, ...]:
        """`rows` (R×…) times the matrix: rows on each input, whose shapes are `sources`."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        product = self.times(torch.positive, *inputs)
        return product if self.offset is None else product + self.offset

    def interval(self, *inputs: Interval) -> Interval:
        centre = self(*(each.centre for each in inputs))
        radius = self.times(torch.abs, *(each.radius for each in inputs))
        return Interval(centre, radius.expand_as(centre))

    def offset_size(self) -> Tensor | float:
        """The sum of the absolute values of the terms that make up the offset."""
        return 0.0 if self.offset is None else self.offset.abs()

    def slack(self, inputs: Sequence[Interval], output: Interval) -> Tensor | None:
        """It holds for any order of summation, with or without fused multiply-adds.

        Each addition errs by at most the roundoff times its result, and adding 0 is exact. No
        partial sum exceeds that of all positive terms or of all negative ones. The larger of those
        two is half of Σ|term| + |Σ term|.
        """
        sizes = [each.magnitude for each in inputs]
        total = self.times(torch.abs, *(size + 1 / LARGEST for size in sizes)) + self.offset_size()
        additions = self.times(_is_nonzero, *map(_is_nonzero, sizes))
        partial_sum = (total + output.magnitude) / 2
        error = ROUNDOFF * (additions * partial_sum + self.roundings * total)
        errors_of_errors = torch.exp(ROUNDOFF * (additions + self.roundings))
        return unless_overflowing(error * errors_of_errors, total)


class Nonlinear(Rule):
    """An operation on one input, which CROWN replaces by linear bounds."""

    @abstractmethod
    def relax(self, x: Interval) -> Step:
        """Linear bounds that hold within `x`."""

    def is_unstable(self, x: Interval) -> Tensor:
        """Which entries of the input would gain from tighter bounds."""
        return x.radius > 0

    def sliding(self) -> Sliding | None:
        return Sliding()


def unless_overflowing(error: Tensor, size: Tensor) -> Tensor:
    """`error` and an allowance for underflow, or NaN where a value of this size may overflow."""
    return torch.where(size < LARGEST, error + 1 / LARGEST, torch.nan)


def _is_nonzero(x: Tensor) -> Tensor:
    return (x != 0).to(x.dtype)
