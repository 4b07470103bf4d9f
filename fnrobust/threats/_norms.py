"""The threat models of the Linf, L2 and L1 norms."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import random
from ..rows import TINY, finite_part, per_row, row_axes, row_keys, row_max, row_sum
from ..tree import Scalar
from ..tree.types import Key
from ._arguments import checked, radius_of_image
from ._solvers import bisect, blend, exceeds, fill, sparse_sign
from ._threat_model import UNIT, Box, Region, ThreatModel


class Linf(ThreatModel):
    """What `linf` builds. A subclass that overrides `project` allows only part of the ball."""

    norm = "linf"
    order = math.inf

    def ascend(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(row_axes(delta))

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        draws = random.uniform(row_keys(key, x), x.shape[1:], -1, 1)
        return draws.to(x.dtype) * self.radius_for(x)

    def region_of(self, x: Tensor) -> Region:
        radius = self.radius_for(x)
        return self.clamp_to_box(x - radius), self.clamp_to_box(x + radius)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        # It names the class, since a subclass's `project_onto` may call its `project`.
        return Linf.project_onto(self, z, Linf.region_of(self, x))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        return z.clamp(region[0], region[1])

    def dual_size(self, grad: Tensor) -> Tensor:
        scale = _pixel_scale(self, grad)
        return (grad if scale is None else grad * scale).abs().sum(row_axes(grad))

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        scale = _pixel_scale(self, room)
        if scale is None:
            return fill(weight, room, gap)
        return scale * fill(weight * scale, room / scale.clamp_min(TINY), gap)


class L2(ThreatModel):
    """What `l2` builds."""

    norm = "l2"
    order = 2.0

    def ascend(self, grad: Tensor) -> Tensor:
        grad = finite_part(grad)
        return grad / per_row(self.size(grad) + TINY, grad)

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=row_axes(delta))

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return L2.project_onto(self, z, (x,))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        delta = z - region[0]
        size = per_row(self.size(delta), z)
        share = size.clamp(max=radius_of_image(self, z)) / (size + TINY)
        return self.clamp_to_box(torch.addcmul(region[0], delta, share))

    def stretch(self, delta: Tensor, x: Tensor) -> Tensor:
        factor = radius_of_image(self, x) / per_row(self.size(delta) + TINY, x)
        return self.clamp_to_box(torch.addcmul(x, delta, factor))

    def dual_size(self, grad: Tensor) -> Tensor:
        return self.size(grad)

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return weight * fill(weight * weight, room / weight.clamp_min(TINY), gap)


class L1(ThreatModel):
    """What `l1` builds."""

    norm = "l1"
    order = 1.0

    def sample(self, key: Key, x: Tensor) -> Tensor:
        return self.project(x + random.normal(row_keys(key, x), x.shape[1:]).to(x.dtype), x)

    def ascend(self, grad: Tensor) -> Tensor:
        return sparse_sign(grad, math.ceil(0.05 * math.prod(grad.shape[1:])))

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(row_axes(delta))

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return L1.project_onto(self, z, (x,))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        """Shrink every pixel's change by one level, at which the changes sum to the radius."""
        x, radius = region[0], radius_of_image(self, z)
        delta = z - x
        length = delta.abs()
        room = (self.clamp_to_box(z) - x).abs()
        zero = x.new_zeros(())

        def shrunk(level: Tensor) -> Tensor:
            return (length - level).clamp(zero, room)

        low, high = bisect(lambda at: row_sum(shrunk(at)), radius, row_max(length), halvings=16)
        more, less = shrunk(low), shrunk(high)
        kept = blend(more, less, row_sum(more), row_sum(less), radius)
        return self.clamp_to_box(torch.addcmul(x, delta.sign(), kept))

    def dual_size(self, grad: Tensor) -> Tensor:
        return grad.abs().amax(row_axes(grad))

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        """Move the pixels whose weight is above one level, each as far as it can go."""
        gain = weight * room
        low, high = bisect(
            lambda at: row_sum(gain * exceeds(weight, at)), gap, row_max(weight), halvings=12
        )
        more, less = room * exceeds(weight, low), room * exceeds(weight, high)
        return blend(more, less, row_sum(weight * more), row_sum(weight * less), gap)


def linf(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """No pixel changes by more than `eps`. Samples are uniform, and ascent follows the sign.

    Args:
        eps: A number, or a tensor with a radius for each example (N), channel (C×1×1) or pixel.
        box: The lowest and highest value of a pixel, as numbers or with one for each channel.
    """
    return checked(Linf, eps, box)


def l2(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The change has Euclidean length at most `eps`, a number or one for each example.

    Samples are drawn on the ball's surface, and then clipped to the box. Projection rescales and
    then clips, as published attacks do. That gives an allowed point, though not always the
    nearest one.
    """
    return checked(L2, eps, box)


def l1(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The pixels' absolute changes sum to at most `eps`, a number or one for each example.

    Projection is onto the intersection of ball and box (Croce & Hein 2021, "Mind the box"),
    found by bisection and not by sorting. Samples are projections of Gaussian noise. Ascent moves
    the 5% of pixels of largest gradient.
    """
    return checked(L1, eps, box)


def _pixel_scale(threat: ThreatModel, x: Tensor) -> Tensor | None:
    """Each pixel's radius as a share of the example's largest, if pixels have their own."""
    radius = threat.radius_for(x)
    if not isinstance(radius, Tensor) or math.prod(radius.shape[1:]) == 1:
        return None
    return radius / row_max(radius).clamp_min(1e-30)
