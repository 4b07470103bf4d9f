"""The threat model in which one square, at a place of the attacker's choice, takes any colours."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import random
from ..errors import InputError
from ..rows import channel_sum, per_row
from ..searches import Search
from ..tree import Scalar
from ..tree.types import Key
from ._arguments import checked
from ._pixels import Pixels, pixel_search
from ._threat_model import UNIT, Box, ThreatModel, box_bounds

_MOVING = 0.25  # The share of a random search's queries that move the patch.


class Patch(Pixels):
    """What `patch` builds."""

    norm = "patch"

    def size(self, delta: Tensor) -> Tensor:
        """The side of the smallest square around the changes."""
        _check_images(delta)
        changed = (delta != 0).any(1)
        return torch.maximum(_span(changed.any(2)), _span(changed.any(1))).to(delta.dtype)

    def best_positions(self, worth: Tensor) -> Tensor:
        _check_images(worth)
        side = self.whole_radius(worth)
        top, left = _best_corner(worth, side)
        return _square(top, left, side, worth)

    def random_search(self, like: Tensor, areas: Sequence[float]) -> Search:
        """Move the patch, or paint a square within it with an extreme colour."""
        return pixel_search(_move_or_paint, self, like, areas)


def patch(eps: Scalar, *, box: Box = UNIT) -> ThreatModel:
    """The pixels of one square with the side `eps` change freely. The attacker chooses its place.

    `eps` is a number, or one for each example. Each image gets a patch of its own.
    """
    return checked(Patch, eps, box)


def _check_images(x: Tensor) -> None:
    if x.ndim != 4:
        raise InputError(f"A patch needs images, N×C×H×W, but the shape is {tuple(x.shape)}.")


def _span(flags: Tensor) -> Tensor:
    """The length from each row's first true flag to its last (N×L to N)."""
    from_first = flags.cumsum(1) > 0
    up_to_last = flags.flip(1).cumsum(1).flip(1) > 0
    return (from_first & up_to_last).sum(1)


def _square(top: Tensor, left: Tensor, side: Scalar, like: Tensor) -> Tensor:
    """The mask (N×1×H×W) of a square in each image."""
    rows = torch.arange(like.shape[2], device=like.device)[:, None] - top
    columns = torch.arange(like.shape[3], device=like.device) - left
    return (rows >= 0) & (rows < side) & ((columns >= 0) & (columns < side))


def _best_corner(worth: Tensor, side: Scalar) -> tuple[Tensor, Tensor]:
    """The first row and column (each N×1×1×1) of the square whose worth is largest."""

    def windows(length: int) -> tuple[Tensor, Tensor]:
        """For each start along an axis, the lines that a window covers, and whether it fits."""
        line = torch.arange(length, device=worth.device)
        start = line[:, None]
        covered = (line - start >= 0) & (line - start < side)
        return covered.double(), (start + side <= length) | (start == 0)

    height, width = worth.shape[2:]
    rows, fits_down = windows(height)
    columns, fits_across = windows(width)
    sums = rows @ worth.double() @ columns.mT
    sums = sums.masked_fill(~(fits_down & fits_across.mT), -math.inf)
    best = per_row(sums.flatten(1).argmax(1), worth)
    return best // width, best % width


def _move_or_paint(
    threat: Patch, area: Tensor, region: tuple[Tensor, ...], z: Tensor, key: Key
) -> Tensor:
    x = region[0]
    height, width = x.shape[2:]
    draws = random.uniform(key, (3 + x.shape[1],)).to(x.dtype)[:, :, None, None]
    moving = draws[:, 0:1] < _MOVING
    row_draw, column_draw, colour_draws = draws[:, 1:2], draws[:, 2:3], draws[:, 3:]
    side = threat.whole_radius(x)

    def moved(start: Tensor, draw: Tensor, length: int) -> Tensor:
        jump = ((2 * draw - 1) * (area.sqrt() * length).clamp_min(1.5)).round()
        return torch.where(moving, start + jump, start).clamp(max=length - side).clamp(min=0)

    old_top, old_left = _best_corner(channel_sum((z - x).abs()), side)
    top, left = moved(old_top, row_draw, height), moved(old_left, column_draw, width)
    z = _roll(z, (top - old_top).long(), axis=2)
    z = _roll(z, (left - old_left).long(), axis=3)

    brush = (area.sqrt() * side).round().clamp_min(1)
    places = side - brush + 1
    brush_top = top + (row_draw * places).floor()
    brush_left = left + (column_draw * places).floor()
    painted = _square(brush_top, brush_left, brush, x) & ~moving
    low, high = box_bounds(threat, x)
    colour = torch.where(colour_draws > 0.5, high, low).to(x.dtype)
    z = torch.where(painted, colour, z)
    return torch.where(_square(top, left, side, x), threat.clamp_to_box(z), x)


def _roll(z: Tensor, shift: Tensor, *, axis: int) -> Tensor:
    """Each image rolled along its height (2) or width (3) by its own shift (N×1×1×1)."""
    length = z.shape[axis]
    lines = torch.arange(length, device=z.device)
    if axis == 2:
        lines = lines[:, None]
    return z.gather(axis, ((lines - shift) % length).expand_as(z))
