"""The threat model in which a number of pixels may take any colour."""

import torch
from torch import Tensor

from ..rows import channel_sum, row_axes
from ..tree import Scalar
from ._arguments import checked
from ._pixels import Pixels
from ._threat_model import UNIT, Box, ThreatModel


class L0(Pixels):
    """What `l0` builds."""

    norm = "l0"

    def size(self, delta: Tensor) -> Tensor:
        return (channel_sum(delta.abs()) != 0).sum(row_axes(delta)).to(delta.dtype)

    def best_positions(self, worth: Tensor) -> Tensor:
        count, flat = self.whole_radius(worth), worth.flatten(1)
        mask = torch.zeros_like(flat, dtype=torch.bool)
        if not isinstance(count, Tensor):
            best = flat.topk(min(int(count), flat.shape[1]), sorted=False).indices
            return mask.scatter(1, best, True).view(worth.shape)
        # A count in a tensor cannot be given to topk, so sort.
        order = flat.argsort(dim=1, descending=True, stable=True)
        leading = torch.arange(flat.shape[1], device=flat.device) < count.reshape(-1, 1)
        return mask.scatter(1, order, leading.expand_as(mask)).view(worth.shape)


def l0(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """At most `eps` pixels change, each freely in all its channels.

    `eps` is a number, or one for each example. Projection is exact (Croce & Hein 2019). Inputs
    that are not N×C×H×W have no channels, so each of their values counts.
    """
    return checked(L0, eps, box)
