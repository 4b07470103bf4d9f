"""From a point on the boundary to the nearest 8-bit image in its direction that is broken."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...rows import per_row, row_max
from ...threats import nearest_8_bit

_DOUBLINGS = 8
_HALVINGS = 10
_FIRST_SCALE = 1.02


def nearest_in_8_bits(x: Tensor, points: Tensor, is_broken: Callable[[Tensor], Tensor]) -> Tensor:
    """Bisect the scale of each change, which is rounded after scaling.

    Near a flat boundary, that gives whole steps to the pixels that do most for their cost. Where no
    scale breaks the example, the result does not either.
    """
    delta = points - x

    def at(scale: Tensor) -> Tensor:
        return nearest_8_bit((x + per_row(scale, x) * delta).clamp(0, 1))

    one_level = 1 / (255 * row_max(delta.abs()).flatten())
    high = one_level.clamp_min(_FIRST_SCALE)
    for _ in range(_DOUBLINGS):
        broken = is_broken(at(high))
        if broken.all():
            break
        high = torch.where(broken, high, 2 * high)
    low = torch.zeros_like(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        broken = is_broken(at(middle))
        low, high = torch.where(broken, low, middle), torch.where(broken, middle, high)
    return at(high)
