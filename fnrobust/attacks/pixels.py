"""The threat models in which a few pixels may take any colour: L0, and a square patch."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..tree import Scalar
from ..tree.types import Key
from ._norms import _built, _whole_radius
from ._pixel_proposals import patch_search, pixel_search
from .rows import axes, keys_for, largest, over_channels, wide
from .search import Search
from .threat import UNIT, Box, ThreatModel, bounds

_REACH = 6.0  # How many widths of the box a step of one radius moves the steepest pixel.


class Pixels(ThreatModel):
    """Some positions change freely, in all their channels. `support` says which sets may.

    A fraction of the radius, as a schedule gives, is rounded down.
    """

    @abstractmethod
    def support(self, worth: Tensor) -> Tensor:
        """The allowed positions whose `worth` (N×1×H×W) has the largest sum, as a mask."""

    def whole_radius(self, x: Tensor) -> Scalar:
        radius = _whole_radius(self, x) * (1 + 1e-6)  # A product may round to just below.
        return radius.floor() if isinstance(radius, Tensor) else math.floor(radius)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        inside = self.clamp_to_box(z)
        # How much nearer to z each position comes, if it is one of those that may change.
        nearer = over_channels((inside - x) * (2 * z - inside - x))
        return torch.where(self.support(nearer), inside, x)

    def ascend(self, grad: Tensor) -> Tensor:
        """The gradient, scaled so that a step goes past the box, whatever the radius.

        `project` then favours the positions at which a linear function would rise most.
        """
        grad, radius = grad.nan_to_num(0.0, 0.0, 0.0), self.radius_for(grad)
        radius = radius.clamp_min(1) if isinstance(radius, Tensor) else max(radius, 1)
        low, high = bounds(self, grad)
        return grad / largest(grad.abs()).clamp_min(1e-30) * (_REACH * (high - low) / radius)

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        """At random positions, each channel moves up or down by the width of the box."""
        low, high = bounds(self, x)
        draws = random.uniform(keys_for(key, x), x.shape[1:], -1, 1).to(x.dtype)
        return draws.sign() * (high - low) * self.support(over_channels(draws.abs()))


class L0(Pixels):
    """What `l0` builds."""

    norm = "l0"

    def size(self, delta: Tensor) -> Tensor:
        return (over_channels(delta.abs()) != 0).sum(axes(delta)).to(delta.dtype)

    def support(self, worth: Tensor) -> Tensor:
        count, flat = self.whole_radius(worth), worth.flatten(1)
        empty = torch.zeros_like(flat, dtype=torch.bool)
        if not isinstance(count, Tensor):
            best = flat.topk(min(int(count), flat.shape[1]), sorted=False).indices
            return empty.scatter(1, best, True).view(worth.shape)
        first = torch.arange(flat.shape[1], device=flat.device) < count.reshape(-1, 1)
        order = flat.argsort(dim=1, descending=True, stable=True)
        return empty.scatter(1, order, first.expand_as(empty)).view(worth.shape)

    def random_search(self, like: Tensor, areas: Sequence[float]) -> Search:
        return pixel_search(self, like, areas)


class Patch(Pixels):
    """What `patch` builds."""

    norm = "patch"

    def size(self, delta: Tensor) -> Tensor:
        changed = (_images(delta) != 0).any(1)
        spans = [
            ((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1)
            for line in (changed.any(2), changed.any(1))
        ]
        return torch.maximum(*spans).to(delta.dtype)

    def support(self, worth: Tensor) -> Tensor:
        return self.window(*self.corner(worth), self.whole_radius(worth), worth)

    def corner(self, worth: Tensor) -> tuple[Tensor, Tensor]:
        """The first row and column (each N×1×1×1) of the square whose worth is largest."""
        side, bands = self.whole_radius(_images(worth)), []
        for length in worth.shape[2:]:
            at = torch.arange(length, device=worth.device)
            offset = at - at[:, None]
            fits = (at[:, None] + side <= length) | (at[:, None] == 0)
            bands.append((((offset >= 0) & (offset < side)).double(), fits))
        (rows, tops), (columns, lefts) = bands
        sums = (rows @ worth.double() @ columns.mT).masked_fill(~(tops & lefts.mT), -math.inf)
        best = wide(sums.flatten(1).argmax(1), worth)
        return best // worth.shape[3], best % worth.shape[3]

    @staticmethod
    def window(top: Tensor, left: Tensor, side: Scalar, like: Tensor) -> Tensor:
        """The mask (N×1×H×W) of a square in each image."""
        rows = torch.arange(like.shape[2], device=like.device)[:, None] - top
        columns = torch.arange(like.shape[3], device=like.device) - left
        return (rows >= 0) & (rows < side) & ((columns >= 0) & (columns < side))

    def random_search(self, like: Tensor, areas: Sequence[float]) -> Search:
        return patch_search(self, like, areas)


def l0(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """At most `eps` pixels change, each freely in all its channels.

    `eps` is a number, or one for each example. Projection is exact (Croce & Hein 2019). Inputs
    that are not N×C×H×W have no channels, so each of their values counts.
    """
    return _built(L0, eps, box)


def patch(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The pixels of one square with the side `eps` change freely. The attacker chooses its place.

    `eps` is a number, or one for each example. Each image gets a patch of its own.
    """
    return _built(Patch, eps, box)


def _images(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise InputError(f"A patch needs images, N×C×H×W, but the shape is {tuple(x.shape)}.")
    return x
