"""Finding a threshold for each example without sorting, for projections and sparse steps.

A fixed number of passes over a batch costs far less than sorting it, and fuses into one kernel.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..rows import row_max, row_sum

# Enough to solve `fill` to float32's precision, unless nearly every pixel hits the box.
_NEWTON_STEPS = 6


def exceeds(a: Tensor, b: Tensor) -> Tensor:
    """a > b as 0.0 and 1.0. On a CPU, arithmetic on booleans is several times slower."""
    return (a - b).sign().relu()


def bisect(
    amount: Callable[[Tensor], Tensor], wanted: Tensor | float, high: Tensor, *, halvings: int
) -> tuple[Tensor, Tensor]:
    """Bracket the level between 0 and `high` at which a decreasing `amount` falls to `wanted`."""
    low = torch.zeros_like(high)
    for i in range(1, halvings + 1):
        middle = torch.add(low, high, alpha=0.5**i)
        low = torch.where(amount(middle) > wanted, middle, low)
    return low, torch.add(low, high, alpha=0.5**halvings)


def blend(
    more: Tensor, less: Tensor, above: Tensor, below: Tensor, wanted: Tensor | float
) -> Tensor:
    """The mixture of two points, with the amounts `above` and `below`, that has `wanted`."""
    share = (wanted - below) / (above - below).clamp_min(1e-30)
    return torch.lerp(less, more, share.clamp(0, 1))


def fill(weight: Tensor, limit: Tensor, gap: Tensor) -> Tensor:
    """min(λ, limit) for the λ at which Σ weight·min(λ, limit) = gap.

    The sum is concave and piecewise linear in λ, so Newton's method climbs to it from below.
    """
    level = gap / row_sum(weight * limit.sign()).clamp_min(1e-30)
    for _ in range(_NEWTON_STEPS - 1):
        filled = torch.minimum(limit, level)
        slope = row_sum(weight * (limit - filled).sign())
        level = level + (gap - row_sum(weight * filled)).relu() / slope.clamp_min(1e-30)
    return torch.minimum(limit, level)


def sparse_sign(grad: Tensor, count: Tensor | int) -> Tensor:
    """The signs of the `count` largest entries of each example, scaled to unit L1 norm."""
    grad = grad.nan_to_num(0.0)
    # A masked gradient spans many orders of magnitude, which only a log scale can tell apart.
    height = (grad.abs().log() - math.log(torch.finfo(torch.float32).tiny)).relu()
    level, _ = bisect(
        lambda at: row_sum(exceeds(height, at)), count - 0.5, row_max(height), halvings=20
    )
    chosen = exceeds(height, level)
    return grad.sign() * chosen / (row_sum(chosen) + 1e-10)
