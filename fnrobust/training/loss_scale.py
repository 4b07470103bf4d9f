"""The factor on the loss that keeps float16's gradients from underflowing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..tree import Scalar

_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    """The factor on the loss, and the number of steps since it last changed."""

    value: Tensor
    good_steps: Tensor


def initial_scale(device: torch.device) -> LossScale:
    return LossScale(torch.tensor(_INITIAL_SCALE, device=device), torch.tensor(0, device=device))


def next_scale(scale: LossScale, finite: Tensor) -> LossScale:
    """Halve after an overflow, and double after 2,000 steps without one."""
    grow = scale.good_steps + 1 >= _GROWTH_INTERVAL
    value_if_finite = torch.where(grow, scale.value * 2, scale.value)
    value = torch.where(finite, value_if_finite, scale.value / 2)
    return LossScale(value, torch.where(finite & ~grow, scale.good_steps + 1, 0))


def scale_gradient(x: Tensor, factor: Scalar) -> Tensor:
    """x itself, but the gradient that flows back through it is multiplied by `factor`."""
    return x.detach() + (x - x.detach()) * factor
