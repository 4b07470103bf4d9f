"""The candidates that Square Attack tries under Linf, L2 and L1 (Andriushchenko et al. 2020).

A window is a mask over the whole image, so that its place and side do not change any shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import random
from ..rows import TINY, per_row
from ..searches import Search
from ..tree import Scalar
from ..tree.types import Key
from ._random_search import random_search

_PLACE_DRAWS = 5  # Two for the corner of each of two windows, and one to turn the pattern.


class Ball(Protocol):
    """The methods of a threat model that these searches use."""

    def project(self, z: Tensor, x: Tensor) -> Tensor: ...
    def stretch(self, delta: Tensor, x: Tensor) -> Tensor: ...
    def size(self, delta: Tensor) -> Tensor: ...
    def radius_for(self, x: Tensor) -> Scalar: ...


def corner_search(ball: Ball, like: Tensor, areas: Sequence[float]) -> Search:
    """Where each pixel has a range of its own: send a window to either end, channel by channel."""

    def stripes(x: Tensor, key: Key) -> tuple[tuple[Tensor, ...], Tensor]:
        radius = ball.radius_for(x)
        low, high = ball.project(x - radius, x), ball.project(x + radius, x)
        dark = random.uniform(key, (x.shape[1], 1, x.shape[3])) < 0.5
        return (low, high), torch.where(dark, low, high)

    def proposal(side: int) -> partial[Tensor]:
        return partial(_paint_window, torch.full((), side, device=like.device))

    sides = [min(max(_side(area, like), 1), *like.shape[2:]) for area in areas]
    return random_search(stripes, proposal, sides)


def mass_search(ball: Ball, order: float, like: Tensor, areas: Sequence[float]) -> Search:
    """Where pixels share a budget: move what one window holds into a pattern in another."""

    def tiles(x: Tensor, key: Key) -> tuple[tuple[Tensor, ...], Tensor]:
        return (x,), _onto_ball(ball, order, x, _random_tiles(order, x, key))

    def proposal(side: int) -> partial[Tensor]:
        pattern = _pattern(side, order, max(like.shape[2:]) + 1, like)
        return partial(_move_mass, ball, order, torch.full((), side, device=like.device), pattern)

    odd_sides = [max(_side(area, like), 3) // 2 * 2 + 1 for area in areas]
    return random_search(tiles, proposal, [min(side, *like.shape[2:]) for side in odd_sides])


def _side(area: float, like: Tensor) -> int:
    """The side of a square that covers this share of an image."""
    height, width = like.shape[2:]
    return round(math.sqrt(area * height * width))


def _draw(key: Key, z: Tensor) -> tuple[Tensor, Tensor]:
    """Uniform numbers that place each example's windows, and a 0 or 1 for each of its channels."""
    draws = random.uniform(key, (_PLACE_DRAWS + z.shape[1],)).to(z.dtype)
    return draws[:, :_PLACE_DRAWS], draws[:, _PLACE_DRAWS:, None, None].round()


def _offsets(draws: Tensor, side: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's (N×H×1) and each column's (N×1×W) offset from a random window's corner."""

    def along(length: int, draw: Tensor) -> Tensor:
        corner = (draw[:, None] * (length + 1 - side)).long()
        return torch.arange(length, device=z.device) - corner

    rows, columns = along(z.shape[2], draws[:, 0]), along(z.shape[3], draws[:, 1])
    return rows[:, :, None], columns[:, None, :]


def _window(rows: Tensor, columns: Tensor, side: Tensor, z: Tensor) -> Tensor:
    """1 inside the window from which these are the offsets, and 0 outside it (N×1×H×W)."""
    down = (rows >= 0) & (rows < side)
    across = (columns >= 0) & (columns < side)
    return (down.to(z.dtype) * across.to(z.dtype))[:, None]


def _paint_window(side: Tensor, region: tuple[Tensor, ...], z: Tensor, key: Key) -> Tensor:
    low, high = region
    places, up = _draw(key, z)
    window = _window(*_offsets(places[:, 0:2], side, z), side, z)
    return torch.lerp(z, torch.lerp(low, high, up), window)


def _move_mass(
    ball: Ball,
    order: float,
    side: Tensor,
    pattern: Tensor,
    region: tuple[Tensor, ...],
    z: Tensor,
    key: Key,
) -> Tensor:
    """Empty one window of the perturbation, and spend what that frees on a pattern in another."""
    x, channels = region[0], z.shape[1]

    def channel_norms(values: Tensor) -> Tensor:
        return ball.size(values.flatten(0, 1)).view(-1, channels, 1, 1)

    places, up = _draw(key, z)
    rows, columns = _offsets(places[:, 0:2], side, z)
    filled = _window(rows, columns, side, z)
    emptied = _window(*_offsets(places[:, 2:4], side, z), side, z)
    delta = z - x
    freed = delta * torch.maximum(filled, emptied)

    old = delta * filled
    placed = _place(pattern, places[:, 4].round().long(), rows, columns)
    new = torch.addcmul(old / (channel_norms(old) + TINY), 2 * up - 1, placed)

    used, radius = per_row(ball.size(delta), x), ball.radius_for(x)
    if order == 2:
        budget = ((radius**2 - used**2).relu() / channels + channel_norms(freed) ** 2).sqrt()
    else:
        budget = (radius - used).relu() + channels * channel_norms(freed)
    moved = torch.addcmul(delta - freed, new, budget / (channel_norms(new) + TINY))
    return _onto_ball(ball, order, x, moved)


def _place(pattern: Tensor, turned: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The pattern, or where `turned` is 1 its transpose, in each example's window (N×1×H×W)."""
    length = pattern.shape[-1]
    # Offsets before the window go to the pattern's last row and column, which are zero.
    rows = rows.masked_fill(rows < 0, length - 1)
    columns = columns.masked_fill(columns < 0, length - 1)
    lines = pattern.flatten(0, 1)[turned[:, None] * length + rows[:, :, 0]]
    return lines.gather(2, columns.expand(-1, rows.shape[1], -1))[:, None]


def _random_tiles(order: float, x: Tensor, key: Key) -> Tensor:
    """A centred grid of patterns, each turned at random and with a random sign in each channel."""
    _, channels, height, width = x.shape
    side = max(min(height // 5, width), 1)
    down, across = height // side, width // side
    draws = random.uniform(key, (channels + 1, down, across)).round()
    turned, signs = draws[:, :1].long(), 2 * draws[:, 1:, :, :, None, None] - 1
    tiles = _pattern(side, order, side, x)[turned] * signs
    grid = tiles.transpose(3, 4).reshape(-1, channels, down * side, across * side)
    extra_rows, extra_columns = height - down * side, width - across * side
    top, left = extra_rows // 2, extra_columns // 2
    return F.pad(grid, (left, extra_columns - left, top, extra_rows - top))


def _onto_ball(ball: Ball, order: float, x: Tensor, delta: Tensor) -> Tensor:
    return ball.stretch(delta, x) if order == 2 else ball.project(x + delta, x)


def _pattern(side: int, order: float, padded: int, like: Tensor) -> Tensor:
    """A bump above a dip, of unit norm, and its transpose: 2×padded×padded, zero past `side`."""

    def from_centre(length: int) -> Tensor:
        return (torch.arange(length, device=like.device) - length // 2).abs()

    def unit(values: Tensor) -> Tensor:
        return values / torch.linalg.vector_norm(values, order).clamp_min(TINY)

    def bump(rows: int) -> Tensor:
        rings = torch.arange(1, side // 2 + 2, device=like.device, dtype=like.dtype)
        heights = (rings ** (-2 if order == 2 else -4)).flip(0).cumsum(0).flip(0)
        return unit(heights[torch.maximum(from_centre(rows)[:, None], from_centre(side))])

    pattern = unit(torch.cat([bump(side // 2), -bump(side - side // 2)]))
    padding = padded - side
    return F.pad(torch.stack([pattern, pattern.T]), (0, padding, 0, padding))
