"""The candidates that Square Attack tries, under each norm.

Windows are masks over the whole image and their side is a tensor, so one compiled update
serves every iteration.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import random
from ..torch_internals.tracing import replaceable
from ..tree.types import Key
from .rows import TINY, wide
from .score import Reading
from .search import Move, Search, record

if TYPE_CHECKING:
    from .threat import Region, ThreatModel


@replaceable
class _State(NamedTuple):
    region: Region
    key: Key
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def corner_search(threat: ThreatModel, like: Tensor, areas: Sequence[float]) -> Search:
    """Where each pixel has a range of its own: send a window to either end, channel by channel."""

    def first(x: Tensor, key: Key) -> tuple[Region, Tensor]:
        radius = threat.radius_for(x)
        low, high = threat.project(x - radius, x), threat.project(x + radius, x)
        stripes = random.uniform(key, (x.shape[1], 1, x.shape[3])) < 0.5
        return (low, high), torch.where(stripes, low, high)

    def update(side: int) -> partial[_State]:
        return partial(_paint, torch.full((), side, device=like.device))

    return _search(first, update, _sides(like, areas, lambda side: max(side, 1)))


def mass_search(threat: ThreatModel, order: float, like: Tensor, areas: Sequence[float]) -> Search:
    """Where pixels share a budget: move what one window holds into a pattern in another."""

    def update(side: int) -> partial[_State]:
        pattern = _pattern(side, order, max(like.shape[2:]) + 1, like)
        return partial(_shift, threat, order, torch.full((), side, device=like.device), pattern)

    sides = _sides(like, areas, lambda side: max(side, 3) | 1)
    return _search(lambda x, key: ((x,), _tiles(threat, order, x, key)), update, sides)


def _sides(like: Tensor, areas: Sequence[float], fit: Callable[[int], int]) -> list[int]:
    height, width = like.shape[2:]
    return [min(fit(round(math.sqrt(area * height * width))), height, width) for area in areas]


def _search(
    first: Callable[[Tensor, Key], tuple[Region, Tensor]],
    update: Callable[[int], partial[_State]],
    sides: list[int],
) -> Search:
    def start(x: Tensor, key: Key) -> _State:
        now, later = random.split(key)
        (region, z), lowest = first(x, now), x.new_full(x.shape[:1], -math.inf)
        return _State(region, later, z, z, lowest, torch.zeros_like(lowest, dtype=torch.bool))

    moves = {side: (Move(update(side), 0, greedy=True),) for side in set(sides)}
    return Search(start, [*[moves[side] for side in sides], (Move(record, 0),)], keeps_best=True)


def _draw(state: _State) -> tuple[Tensor, Tensor]:
    """Five uniform numbers for each example, and a 0 or 1 for each of its channels."""
    draws = random.uniform(state.key, (5 + state.best.shape[1],)).to(state.best.dtype)
    return draws, draws[:, 5:, None, None].round()


def _paint(side: Tensor, state: _State, reading: Reading) -> _State:
    state = record(state, reading)
    z, (draws, up) = state.best, _draw(state)
    inside = _mask(*_window(draws[:, 0:2], side, z), side, z)
    point = torch.lerp(z, torch.lerp(state.region[0], state.region[1], up), inside)
    return state._replace(key=random.fold(state.key, 0), point=point)


def _shift(
    threat: ThreatModel,
    order: float,
    side: Tensor,
    pattern: Tensor,
    state: _State,
    reading: Reading,
) -> _State:
    state = record(state, reading)
    draws, up = _draw(state)
    point = _move_mass(threat, order, side, pattern, state.region[0], state.best, draws, 2 * up - 1)
    return state._replace(key=random.fold(state.key, 0), point=point)


def _window(draws: Tensor, side: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's (N×H×1) and each column's (N×1×W) offset from a random window's corner."""
    rows, columns = (
        torch.arange(length, device=z.device) - (draws[:, i, None] * (length + 1 - side)).long()
        for i, length in enumerate(z.shape[2:])
    )
    return rows[:, :, None], columns[:, None, :]


def _mask(rows: Tensor, columns: Tensor, side: Tensor, z: Tensor) -> Tensor:
    across, down = (columns >= 0) & (columns < side), (rows >= 0) & (rows < side)
    return (down.to(z.dtype) * across.to(z.dtype))[:, None]


def _move_mass(
    threat: ThreatModel,
    order: float,
    side: Tensor,
    pattern: Tensor,
    x: Tensor,
    z: Tensor,
    draws: Tensor,
    sign: Tensor,
) -> Tensor:
    """Empty one window of the perturbation, and spend what that frees on a pattern in another."""

    def norms(values: Tensor) -> Tensor:
        return threat.size(values.flatten(0, 1)).view(-1, x.shape[1], 1, 1)

    rows, columns = _window(draws[:, 0:2], side, z)
    filled = _mask(rows, columns, side, z)
    both = torch.maximum(filled, _mask(*_window(draws[:, 2:4], side, z), side, z))
    delta, length = z - x, pattern.shape[-1]
    # Offsets outside the window go to the pattern's last row and column, which are zero.
    rows, columns = (at.masked_fill(at < 0, length - 1) for at in (rows, columns))
    lines = pattern.flatten(0, 1)[draws[:, 4, None].round().long() * length + rows[:, :, 0]]
    placed = lines.gather(2, columns.expand(-1, x.shape[2], -1))[:, None]
    old, freed = delta * filled, delta * both
    new = torch.addcmul(old / (norms(old) + TINY), sign, placed)
    used, channels, radius = wide(threat.size(delta), x), x.shape[1], threat.radius_for(x)
    if order == 2:
        budget = ((radius**2 - used**2).relu() / channels + norms(freed) ** 2).sqrt()
    else:
        budget = (radius - used).relu() + channels * norms(freed)
    return _finish(
        threat, order, x, torch.addcmul(delta - freed, new, budget / (norms(new) + TINY))
    )


def _tiles(threat: ThreatModel, order: float, x: Tensor, key: Key) -> Tensor:
    _, channels, height, width = x.shape
    side = max(min(height // 5, width), 1)
    down, across = height // side, width // side
    pattern = _pattern(side, order, side, x)
    draws = random.uniform(key, (channels + 1, down, across)).round()
    tiles = pattern[draws[:, :1].long()] * (2 * draws[:, 1:, :, :, None, None] - 1)
    delta = tiles.transpose(3, 4).reshape(-1, channels, down * side, across * side)
    spare_rows, spare_columns = height - down * side, width - across * side
    top, left = spare_rows // 2, spare_columns // 2
    padding = (left, spare_columns - left, top, spare_rows - top)
    return _finish(threat, order, x, torch.nn.functional.pad(delta, padding))


def _finish(threat: ThreatModel, order: float, x: Tensor, delta: Tensor) -> Tensor:
    return threat.stretch(delta, x) if order == 2 else threat.project(x + delta, x)


def _pattern(side: int, order: float, padded: int, like: Tensor) -> Tensor:
    """A bump above a dip, of unit norm, and its transpose: 2×padded×padded, zero past `side`."""

    def offsets(length: int) -> Tensor:
        return (torch.arange(length, device=like.device) - length // 2).abs()

    def unit(values: Tensor) -> Tensor:
        return values / torch.linalg.vector_norm(values, order).clamp_min(TINY)

    def bump(rows: int) -> Tensor:
        rings = torch.arange(1, side // 2 + 2, device=like.device, dtype=like.dtype)
        heights = (rings ** (-2 if order == 2 else -4)).flip(0).cumsum(0).flip(0)
        return unit(heights[torch.maximum(offsets(rows)[:, None], offsets(side))])

    pattern = unit(torch.cat([bump(side // 2), -bump(side - side // 2)]))
    return torch.nn.functional.pad(torch.stack([pattern, pattern.T]), (0, padded - side) * 2)
