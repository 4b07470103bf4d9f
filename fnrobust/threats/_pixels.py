"""What L0 and patches share: a few positions may take any colour."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import random
from ..rows import channel_sum, finite_part, row_keys, row_max
from ..searches import Search
from ..tree import Scalar
from ..tree.types import Key
from ._arguments import radius_of_image
from ._random_search import random_search
from ._threat_model import ThreatModel, box_bounds

_REACH = 6.0  # How many widths of the box a step of one radius moves the steepest pixel.
_REPLACED = 0.375  # Times Square's area, so that the share of replaced positions begins at 0.3.


class Pixels(ThreatModel):
    """Some positions change freely, in all their channels. A subclass says which may.

    It needs `size` and `best_positions`. A fraction of the radius, as a schedule gives, is rounded
    down.
    """

    @abstractmethod
    def best_positions(self, worth: Tensor) -> Tensor:
        """The allowed positions whose `worth` (N×1×H×W) has the largest sum, as a mask."""

    def whole_radius(self, x: Tensor) -> Scalar:
        """The radius, rounded down."""
        radius = radius_of_image(self, x) * (1 + 1e-6)  # A product may round to just below.
        return radius.floor() if isinstance(radius, Tensor) else math.floor(radius)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        inside = self.clamp_to_box(z)
        # How much nearer to z each position comes, if it is one of those that may change.
        nearer = channel_sum((inside - x) * (2 * z - inside - x))
        return torch.where(self.best_positions(nearer), inside, x)

    def ascend(self, grad: Tensor) -> Tensor:
        """The gradient, scaled so that a step goes past the box, whatever the radius.

        `project` then favours the positions at which a linear function would rise most.
        """
        grad, radius = finite_part(grad), self.radius_for(grad)
        radius = radius.clamp_min(1) if isinstance(radius, Tensor) else max(radius, 1)
        low, high = box_bounds(self, grad)
        return grad / row_max(grad.abs()).clamp_min(1e-30) * (_REACH * (high - low) / radius)

    def noise_like(self, key: Key, x: Tensor) -> Tensor:
        """At random positions, each channel moves up or down by the width of the box."""
        low, high = box_bounds(self, x)
        draws = random.uniform(row_keys(key, x), x.shape[1:], -1, 1).to(x.dtype)
        return draws.sign() * (high - low) * self.best_positions(channel_sum(draws.abs()))

    def random_search(self, like: Tensor, areas: Sequence[float]) -> Search:
        """Give up a share of the positions, and at least one, for others of an extreme colour."""
        return pixel_search(_replace_positions, self, like, areas)


def pixel_search(
    propose: Callable[..., Tensor], threat: Pixels, like: Tensor, areas: Sequence[float]
) -> Search:
    """A random search after Sparse-RS (Croce et al. 2022), from a random allowed point.

    `propose(threat, area, region, best, key)` needs no other state, since the changes in the best
    image show which positions it holds.
    """

    def first(x: Tensor, key: Key) -> tuple[tuple[Tensor, ...], Tensor]:
        return (x,), threat.sample(key, x)

    def proposal(area: float) -> partial[Tensor]:
        return partial(propose, threat, like.new_full((), area))

    return random_search(first, proposal, areas)


def _replace_positions(
    threat: Pixels, area: Tensor, region: tuple[Tensor, ...], z: Tensor, key: Key
) -> Tensor:
    x = region[0]
    channels, pixels = x.shape[1], x.shape[2] * x.shape[3]
    draws = random.uniform(key, (channels + pixels,)).to(x.dtype)
    colour_draws = draws[:, :channels, None, None]
    priority = draws[:, channels:].reshape(-1, 1, *x.shape[2:])

    held = channel_sum((z - x).abs()) != 0
    lowest_held = -row_max(torch.where(held, -priority, -1))
    kept = held & (priority > _REPLACED * area) & (priority > lowest_held)
    chosen = threat.best_positions(priority + kept)

    low, high = box_bounds(threat, x)
    # The farther end of a channel's range is the likelier, so a query seldom changes nothing.
    up = colour_draws * (high - low) > x - low
    colour = torch.where(up, high, low).to(x.dtype)
    return torch.where(kept, z, torch.where(chosen, colour, x))
