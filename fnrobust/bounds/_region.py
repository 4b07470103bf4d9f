"""The images that a bound covers, and the least value of a linear function among them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..threats import L2, Linf, ThreatModel
from ._interval import Interval

_NEWTON_STEPS = 8
_TINY = 1e-18  # Its square is still a float32.


class Region(NamedTuple):
    """A ball within the box, around each of N images.

    Attributes:
        centre: The images.
        box: The range of each pixel. Under Linf that is all there is to say.
        radius: Under L2, the radius of each ball (N). Under Linf, None.
    """

    centre: Tensor
    box: Interval
    radius: Tensor | None

    def minimum(self, rows: Tensor) -> Tensor:
        """A lower bound (N×R) on each linear function in `rows` (N×R×C×H×W).

        It is exact under Linf. Under L2 the ball enters through a Lagrange multiplier. Any
        multiplier gives a lower bound, and the best one gives the minimum.
        """
        in_box = self.box.minimum(rows)
        if self.radius is None:
            return in_box
        flat = rows.flatten(2)
        change, length = self._descend(flat, self.radius)
        excess = change.square().sum(2) - self.radius[:, None].square()
        value = (flat * (self.centre.flatten(1)[:, None] + change)).sum(2)
        return in_box.maximum(value + excess / (2 * length))

    def _descend(self, rows: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The step -t·row, clipped to the box, that just reaches the ball's surface; and t.

        Its squared length is concave in t², so Newton's method approaches from within the ball.
        """
        down = (self.box.low - self.centre).flatten(1)[:, None]
        up = (self.box.high - self.centre).flatten(1)[:, None]
        squares, room = rows.square().detach(), torch.where(rows > 0, down, up).square().detach()
        target = radius[:, None, None].square().detach()
        squared_length = torch.zeros_like(squares[..., :1])
        for _ in range(_NEWTON_STEPS):
            unclipped = squared_length * squares
            missing = target - unclipped.minimum(room).sum(2, keepdim=True)
            slope = (squares * (unclipped < room)).sum(2, keepdim=True)
            squared_length = squared_length + missing / slope.clamp_min(_TINY)
        length = squared_length.clamp(_TINY**2, _TINY**-2).sqrt()
        return (-length * rows).clamp(down, up), length.squeeze(2)


def check_threat(threat: ThreatModel) -> None:
    """Refuse a threat model that has no bounds. A subclass could allow anything."""
    if type(threat) not in (Linf, L2):
        raise InputError(
            f"Bounds need the threat model linf or l2, and this is {type(threat).__name__}."
        )


def region_of(threat: ThreatModel, x: Tensor) -> Region:
    """The images that `threat` allows in place of `x` (N×C×H×W), in the type of `x`."""
    check_threat(threat)
    radius = threat.radius_for(x)
    # Resizing can leave a pixel just outside the box, and the image itself must be covered.
    low = threat.clamp_to_box(x - radius).minimum(x)
    high = threat.clamp_to_box(x + radius).maximum(x)
    box = Interval.between(low, high)
    if isinstance(threat, Linf):
        return Region(x, box, None)
    return Region(x, box, (torch.zeros_like(x) + radius).flatten(1).amax(1))
