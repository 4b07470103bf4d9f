"""The threat models of the Linf, L2 and L1 norms."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import random
from ..errors import InputError, check_range
from ..torch_internals.tracing import is_plain_eager
from ..tree import Scalar
from ..tree.types import Key
from .rows import TINY, axes, bisect, blend, exceeds, keys_for, largest, total, wide
from .threat import UNIT, Box, Region, Threat, ThreatModel

# Enough to solve `_fill` to float32's precision, unless nearly every pixel hits the box.
_NEWTON_STEPS = 6


class Linf(ThreatModel):
    """What `linf` builds. A subclass that overrides `project` allows only part of the ball."""

    norm = "linf"
    order = math.inf

    def ascend(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(axes(delta))

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        draws = random.uniform(keys_for(key, x), x.shape[1:], -1, 1)
        return draws.to(x.dtype) * self.radius_for(x)

    def region_of(self, x: Tensor) -> Region:
        radius = self.radius_for(x)
        return self.clamp_to_box(x - radius), self.clamp_to_box(x + radius)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return Linf.project_onto(self, z, Linf.region_of(self, x))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        return z.clamp(region[0], region[1])

    def dual_size(self, grad: Tensor) -> Tensor:
        scale = _pixel_scale(self, grad)
        return (grad if scale is None else grad * scale).abs().sum(axes(grad))

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        scale = _pixel_scale(self, room)
        if scale is None:
            return _fill(weight, room, gap)
        return scale * _fill(weight * scale, room / scale.clamp_min(TINY), gap)


class L2(ThreatModel):
    """What `l2` builds."""

    norm = "l2"
    order = 2.0

    def ascend(self, grad: Tensor) -> Tensor:
        grad = grad.nan_to_num(0.0, 0.0, 0.0)
        return grad / wide(self.size(grad) + TINY, grad)

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=axes(delta))

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return L2.project_onto(self, z, (x,))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        delta = z - region[0]
        size = wide(self.size(delta), z)
        share = size.clamp(max=_whole_radius(self, z)) / (size + TINY)
        return self.clamp_to_box(torch.addcmul(region[0], delta, share))

    def stretch(self, delta: Tensor, x: Tensor) -> Tensor:
        factor = _whole_radius(self, x) / wide(self.size(delta) + TINY, x)
        return self.clamp_to_box(torch.addcmul(x, delta, factor))

    def dual_size(self, grad: Tensor) -> Tensor:
        return self.size(grad)

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return weight * _fill(weight * weight, room / weight.clamp_min(TINY), gap)


class L1(ThreatModel):
    """What `l1` builds."""

    norm = "l1"
    order = 1.0

    def sample(self, key: Key, x: Tensor) -> Tensor:
        return self.project(x + random.normal(keys_for(key, x), x.shape[1:]).to(x.dtype), x)

    def ascend(self, grad: Tensor) -> Tensor:
        return sparse_sign(grad, math.ceil(0.05 * math.prod(grad.shape[1:])))

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(axes(delta))

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return L1.project_onto(self, z, (x,))

    def project_onto(self, z: Tensor, region: Region) -> Tensor:
        x, radius = region[0], _whole_radius(self, z)
        delta = z - x
        length, room, zero = delta.abs(), (self.clamp_to_box(z) - x).abs(), x.new_zeros(())

        def shrunk(level: Tensor) -> Tensor:
            return (length - level).clamp(zero, room)

        low, high = bisect(lambda at: total(shrunk(at)), radius, largest(length), halvings=16)
        more, less = shrunk(low), shrunk(high)
        kept = blend(more, less, total(more), total(less), radius)
        return self.clamp_to_box(torch.addcmul(x, delta.sign(), kept))

    def dual_size(self, grad: Tensor) -> Tensor:
        return grad.abs().amax(axes(grad))

    def shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        gain = weight * room
        low, high = bisect(
            lambda at: total(gain * exceeds(weight, at)), gap, largest(weight), halvings=12
        )
        more, less = room * exceeds(weight, low), room * exceeds(weight, high)
        return blend(more, less, total(weight * more), total(weight * less), gap)


def linf(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """No pixel changes by more than `eps`. Samples are uniform, and ascent follows the sign.

    Args:
        eps: A number, or a tensor with a radius for each example (N), channel (C×1×1) or pixel.
        box: The lowest and highest value of a pixel, as numbers or with one for each channel.
    """
    return _built(Linf, eps, box)


def l2(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The change has Euclidean length at most `eps`, a number or one for each example.

    Samples are drawn on the ball's surface, and then clipped to the box. Projection rescales and
    then clips, as published attacks do. That gives an allowed point, though not always the
    nearest one.
    """
    return _built(L2, eps, box)


def l1(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The pixels' absolute changes sum to at most `eps`, a number or one for each example.

    Projection is onto the intersection of ball and box (Croce & Hein 2021, "Mind the box"),
    found by bisection and not by sorting. Samples are projections of Gaussian noise. Ascent moves
    the 5% of pixels of largest gradient.
    """
    return _built(L1, eps, box)


def _built(kind: type[Threat], eps: Any, box: Any) -> Threat:
    if isinstance(eps, str):
        raise InputError(f"eps must be a number. For text, call threat_model(norm, {eps!r}).")
    eps = _setting(eps)
    check_range("eps", eps, at_least=0)
    if isinstance(eps, Tensor) and eps.ndim and is_plain_eager() and eps.is_cpu:
        for extreme in eps.aminmax():
            check_range("eps", float(extreme), at_least=0)
    if box is not UNIT:
        if not isinstance(box, (tuple, list)) or len(box) != 2:
            raise InputError(f"box must be the lowest and highest pixel value, but is {box!r}.")
        box = low, high = _setting(box[0]), _setting(box[1])
        widths = [high - low] if not isinstance(high - low, Tensor) else []
        if not widths and is_plain_eager() and (high - low).is_cpu:
            widths = [float(extreme) for extreme in (high - low).aminmax()]
        for width in widths:
            check_range("The box's upper end, less its lower,", width, above=0)
    return kind(eps, box=box)


def _setting(value: Any) -> Any:
    """A number or a tensor, from those or from a list or an array."""
    if isinstance(value, (int, float, Tensor)):
        return value
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.ndim else float(value)


def _pixel_scale(threat: ThreatModel, x: Tensor) -> Tensor | None:
    """Each pixel's radius as a share of the example's largest, if pixels have their own."""
    radius = threat.radius_for(x)
    if not isinstance(radius, Tensor) or math.prod(radius.shape[1:]) == 1:
        return None
    return radius / largest(radius).clamp_min(1e-30)


def _whole_radius(threat: ThreatModel, x: Tensor) -> Any:
    radius = threat.radius_for(x)
    if isinstance(radius, Tensor) and math.prod(radius.shape[1:]) > 1:
        raise InputError(
            f"Under {threat.norm} a radius holds for a whole image, so eps must be a number or "
            f"have one for each example, but its shape is {tuple(radius.shape)}."
        )
    return radius


def sparse_sign(grad: Tensor, count: Tensor | int) -> Tensor:
    """The signs of the `count` largest entries of each example, scaled to unit L1 norm."""
    grad = grad.nan_to_num(0.0)
    height = _log_height(grad.abs())
    level, _ = bisect(
        lambda at: total(exceeds(height, at)), count - 0.5, largest(height), halvings=20
    )
    chosen = exceeds(height, level)
    return grad.sign() * chosen / (total(chosen) + 1e-10)


def _log_height(length: Tensor) -> Tensor:
    """How far each length lies above float32's least, on a log scale.

    A masked gradient spans many orders of magnitude, which a linear bisection cannot tell apart.
    """
    return (length.log() - math.log(torch.finfo(torch.float32).tiny)).relu()


def _fill(weight: Tensor, limit: Tensor, gap: Tensor) -> Tensor:
    """min(λ, limit) for the λ at which Σ weight·min(λ, limit) = gap.

    The sum is concave and piecewise linear in λ, so Newton's method climbs to it from below.
    """
    level = gap / total(weight * limit.sign()).clamp_min(1e-30)
    for _ in range(_NEWTON_STEPS - 1):
        filled = torch.minimum(limit, level)
        slope = total(weight * (limit - filled).sign())
        level = level + (gap - total(weight * filled)).relu() / slope.clamp_min(1e-30)
    return torch.minimum(limit, level)
