"""The layers of a collapsed network, and how each is replaced by linear bounds.

The variables are the pixels, and then the outputs of the unstable units, each measured from the
centre of its range. Tensors have a row for each variable or unit, and a column for each domain.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._matrix import Matrix


class Choices(NamedTuple):
    """What each unit's bounds may choose. All choices within these ranges are sound.

    Attributes:
        slope: In [0, 1], that of the line below the ReLU (Xu et al. 2021).
        cut: In [0, 1], how much of the cut is taken off the chord above it.
        multiplier: At least 0, that of the constraint which a split adds (Wang et al. 2021).
    """

    slope: Tensor
    cut: Tensor
    multiplier: Tensor


class Relus(NamedTuple):
    """Unstable ReLUs. Their inputs z are within `slack` of `matrix`·v + `bias`.

    Attributes:
        sizes: The matrix's absolute values.
        reach: The most by which z can differ from `bias`, as the variables v vary freely.
        low: The least that z can be, which is negative.
        high: The most that z can be, which is positive.
    """

    matrix: Matrix
    sizes: Matrix
    bias: Tensor
    slack: Tensor
    reach: Tensor
    low: Tensor
    high: Tensor

    @property
    def centre(self) -> Tensor:
        return self.high / 2

    @property
    def radius(self) -> Tensor:
        return self.high / 2

    @property
    def chord(self) -> tuple[Tensor, Tensor]:
        """The slope and the intercept of the line from (low, 0) to (high, high)."""
        slope = self.high / (self.high - self.low)
        return slope, -self.low * slope

    def substitute(
        self, weights: Tensor, sides: Tensor, choices: Choices, point: Tensor, radius: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Coefficients on the earlier variables, and a constant, that lie below Σ weights·outputs.

        A ReLU lies above slope·z, and below its chord less the cut. Once split, it is z or 0.

        Args:
            sides: 1 where a unit is on, -1 where it is off, and 0 where it is not split.
            point: Where the cut is tight, for each earlier variable, in units of its `radius`.
        """
        unsplit = weights * (1 - sides.abs())
        positive, negative = unsplit.clamp(min=0), unsplit.clamp(max=0)
        slope, intercept = self.chord
        on_inputs = weights * sides.relu() + positive * choices.slope + negative * slope
        # Multipliers are in units of the typical weight, so that one rate serves every model.
        on_inputs = on_inputs - choices.multiplier * sides * weights.detach().abs().mean(0)

        cut_on_inputs, coefficients, constant = self._cut(-negative * choices.cut, point, radius)
        on_inputs = on_inputs + cut_on_inputs
        constant = constant + negative * intercept + on_inputs * self.bias
        constant = constant - on_inputs.abs() * self.slack
        return coefficients + self.matrix.T @ on_inputs, constant.sum(0)

    def gains(self, weights: Tensor, sides: Tensor) -> Tensor:
        """What each unit's chord costs the bound, which a split may win back. -1 if it is split."""
        _, intercept = self.chord
        return torch.where(sides == 0, (-weights).relu() * intercept, -1)

    def _cut(self, weights: Tensor, point: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A lower bound on `weights`·(chord - ReLU): terms in z, terms in v, and constants.

        The chord knows only the range of z. But a linear bound is least at a corner of the box of
        v, and there the ReLU's convex hull is exact (Anderson et al. 2020). This cut comes close to
        that hull with one parameter for each variable, where the hull has one for each weight.

        Let k be the value of z at `point`. The gap under the chord is a tent with its top at 0, and
        the gap under the chord of |z - k| is a tent with its top at k. So the first is at least
        `share` times the second. And |z - k| ≤ `sizes`·(radius - point·v), which is linear in v,
        because each |v - point·radius| lies below its own chord.
        """
        knot = self.matrix @ (point * radius) + self.bias
        share = 0.5 / (1 - torch.minimum(knot / self.low, knot / self.high))
        at_low, at_high = (self.low - knot).abs(), (self.high - knot).abs()
        slope = (at_high - at_low) / (self.high - self.low)
        weights = weights * share
        constant = weights * (at_low - slope * self.low - self.reach)
        return weights * slope, point * (self.sizes.T @ weights), constant


class Fixed(NamedTuple):
    """Units of any other kind. They keep the lines that CROWN chose, and are never split.

    `matrix`·v + `bias` lies below their outputs in its first half of rows, and below their negated
    outputs in the second.
    """

    matrix: Matrix
    bias: Tensor
    centre: Tensor
    radius: Tensor

    def substitute(
        self, weights: Tensor, sides: Tensor, choices: Choices, point: Tensor, radius: Tensor
    ) -> tuple[Tensor, Tensor]:
        on_rows = torch.cat([weights, -weights]).relu()
        return self.matrix.T @ on_rows, (on_rows * self.bias).sum(0)

    def gains(self, weights: Tensor, sides: Tensor) -> Tensor:
        return torch.full_like(weights, -1)


Layer = Relus | Fixed
