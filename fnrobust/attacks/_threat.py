"""Threat models: the points that an attacker may choose from, and how to move among them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .. import random
from .._errors import InputError, check_range, choose
from .._types import Key, Scalar
from ._rows import TINY, axes, bisect, blend, exceeds, keys_for, largest, total, wide

Region = tuple[Tensor, ...]

# Enough to solve `_fill` to float32's precision, unless nearly every pixel hits the box.
_NEWTON_STEPS = 6


@dataclass(frozen=True)
class ThreatModel(ABC):
    """The images in [0, 1] within `eps` of a clean one. Build one with `linf`, `l2` or `l1`.

    Every method takes a batch, N×…, and treats each example by itself.

    Attributes:
        eps: The radius, in the units of the pixels. It may be a 0-d tensor.
        norm: "linf", "l2" or "l1".
        order: The p of the norm.
    """

    eps: Scalar
    norm: ClassVar[str]
    order: ClassVar[float]

    def sample(self, key: Key, x: Tensor) -> Tensor:
        """A random allowed point near `x`, from one key or one for each example."""
        return self.project(x + self._noise(key, x), x)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        """`z` brought into the ball round `x` and into [0, 1]."""
        return self._confine(z, self._region(x))

    @abstractmethod
    def ascend(self, grad: Tensor) -> Tensor:
        """A direction of unit norm in which a function with this gradient rises steeply."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation (N)."""

    def _noise(self, key: Key, x: Tensor) -> Tensor:
        """A zero-mean perturbation in the ball, which ignores the box."""
        draws = random.normal(keys_for(key, x), x.shape[1:]).to(x.dtype)
        return draws * (self.eps / wide(self.size(draws), x))

    def _rim(self, key: Key, x: Tensor) -> Tensor:
        """A random perturbation whose norm is the radius."""
        noise = self._noise(key, x)
        return noise * (self.eps / wide(self.size(noise) + TINY, x))

    def _region(self, x: Tensor) -> Region:
        """What `_confine` needs to know of `x`, worked out once for all iterations."""
        return (x,)

    @abstractmethod
    def _confine(self, z: Tensor, region: Region) -> Tensor: ...

    @abstractmethod
    def _dual_size(self, grad: Tensor) -> Tensor:
        """The dual norm (N): how far a linear function can rise over the unit ball."""

    @abstractmethod
    def _shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        """The m of least norm with 0 ≤ m ≤ room and Σ weight·m = gap, if there is one."""


class _Linf(ThreatModel):
    norm = "linf"
    order = math.inf

    def ascend(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(axes(delta))

    def _noise(self, key: Key, x: Tensor) -> Tensor:
        return random.uniform(keys_for(key, x), x.shape[1:], -1, 1).to(x.dtype) * self.eps

    def _region(self, x: Tensor) -> Region:
        return (x - self.eps).clamp(0, 1), (x + self.eps).clamp(0, 1)

    def _confine(self, z: Tensor, region: Region) -> Tensor:
        return z.clamp(region[0], region[1])

    def _dual_size(self, grad: Tensor) -> Tensor:
        return grad.abs().sum(axes(grad))

    def _shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return _fill(weight, room, gap)


class _L2(ThreatModel):
    norm = "l2"
    order = 2.0

    def ascend(self, grad: Tensor) -> Tensor:
        return (grad / wide(self.size(grad) + TINY, grad)).nan_to_num(0.0)

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=axes(delta))

    def _confine(self, z: Tensor, region: Region) -> Tensor:
        delta = z - region[0]
        size = wide(self.size(delta), z)
        return torch.addcmul(region[0], delta, size.clamp(max=self.eps) / (size + TINY)).clamp(0, 1)

    def _dual_size(self, grad: Tensor) -> Tensor:
        return self.size(grad)

    def _shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return weight * _fill(weight * weight, room / weight.clamp_min(TINY), gap)


class _L1(ThreatModel):
    norm = "l1"
    order = 1.0

    def sample(self, key: Key, x: Tensor) -> Tensor:
        return self.project(x + random.normal(keys_for(key, x), x.shape[1:]).to(x.dtype), x)

    def ascend(self, grad: Tensor) -> Tensor:
        return sparse_sign(grad, math.ceil(0.05 * math.prod(grad.shape[1:])))

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(axes(delta))

    def _confine(self, z: Tensor, region: Region) -> Tensor:
        x = region[0]
        delta = z - x
        length, room, zero = delta.abs(), (z.clamp(0, 1) - x).abs(), x.new_zeros(())

        def shrunk(level: Tensor) -> Tensor:
            return (length - level).clamp(zero, room)

        low, high = bisect(lambda at: total(shrunk(at)), self.eps, largest(length), halvings=16)
        more, less = shrunk(low), shrunk(high)
        kept = blend(more, less, total(more), total(less), self.eps)
        return torch.addcmul(x, delta.sign(), kept).clamp(0, 1)

    def _dual_size(self, grad: Tensor) -> Tensor:
        return grad.abs().amax(axes(grad))

    def _shortest(self, weight: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        gain = weight * room
        low, high = bisect(
            lambda at: total(gain * exceeds(weight, at)), gap, largest(weight), halvings=12
        )
        more, less = room * exceeds(weight, low), room * exceeds(weight, high)
        return blend(more, less, total(weight * more), total(weight * less), gap)


def linf(eps: Scalar) -> ThreatModel:
    """No pixel changes by more than `eps`. Samples are uniform, and ascent follows the sign."""
    check_range("eps", eps, at_least=0)
    return _Linf(eps)


def l2(eps: Scalar) -> ThreatModel:
    """The change has Euclidean length at most `eps`.

    Projection rescales and then clips, as published attacks do. That gives an allowed point,
    though not always the nearest one.
    """
    check_range("eps", eps, at_least=0)
    return _L2(eps)


def l1(eps: Scalar) -> ThreatModel:
    """The pixels' absolute changes sum to at most `eps`.

    Projection is onto the intersection of ball and box (Croce & Hein 2021, "Mind the box"),
    found by bisection and not by sorting. Ascent moves the 5% of pixels of largest gradient.
    """
    check_range("eps", eps, at_least=0)
    return _L1(eps)


def threat_model(norm: str, eps: str | float) -> ThreatModel:
    """The threat model that a user named, such as `threat_model("linf", "8/255")`."""
    build = choose("norm", norm, {"linf": linf, "l2": l2, "l1": l1})
    radius = parse_number(eps)
    if build is linf and radius >= 1:
        raise InputError(
            f"eps is {eps}, but pixels lie in [0, 1], so under linf that allows any image. "
            f"Did you mean {radius:g}/255?"
        )
    return build(radius)


def parse_number(text: str | float) -> float:
    """A finite number, written as a decimal (`0.031`) or as a fraction (`8/255`)."""
    above, slash, below = str(text).partition("/")
    try:
        number = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{text!r} is not a number. Write a decimal or a fraction, like 8/255.")
    return number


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
