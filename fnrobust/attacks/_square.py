"""Square Attack (Andriushchenko et al. 2020): random search, with no gradients.

Windows are masks over the whole image and their side is a tensor, so one compiled update
serves every iteration.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from .._errors import InputError, check_range
from .._tracing import replaceable
from .._types import Key
from ._rows import TINY, keys_for, pick, wide
from ._search import Attack, Move, Reading, Score, Search, State, improves, read, run
from ._threat import Region, ThreatModel

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def square(
    threat: ThreatModel, *, queries: int = 5000, area: float = 0.8, rescale: bool = True
) -> Attack:
    """Change one random square at a time, keep what raises the score, and return the best.

    Images must be N×C×H×W. Unlike in the authors' code, each example draws its own windows,
    and those can reach the last row and column.

    Args:
        area: The share of the image that the first squares cover. It halves nine times.
        rescale: Fit those halvings to `queries`, and not to 10,000. AutoAttack does not.
    """
    check_range("queries", queries, at_least=1)
    check_range("area", area, above=0, at_most=1)

    def attack(score: Score, x: Tensor, key: Key) -> Tensor:
        search = square_search(threat, x, queries, area, rescale)
        return run(search, lambda z, _: read(score, z, False), x, key).best

    return attack


@replaceable
class _State(NamedTuple):
    region: Region
    key: Key
    point: Tensor
    best: Tensor
    best_loss: Tensor
    fooled: Tensor


def square_search(
    threat: ThreatModel, like: Tensor, queries: int, area: float = 0.8, rescale: bool = False
) -> Search:
    """The search for images with the shape, type and device of `like`."""
    if like.ndim != 4:
        raise InputError(f"Square needs images, N×C×H×W, but the shape is {tuple(like.shape)}.")
    height, width = like.shape[2:]
    signed = threat.order == math.inf
    by_side: dict[int, tuple[Move, ...]] = {}
    iterations = []
    for i in range(queries):
        at = 10000 * i // queries if rescale else i
        side = round(math.sqrt(area / 2 ** sum(at > h for h in _HALVINGS) * height * width))
        side = min(max(side, 1) if signed else max(side, 3) | 1, height, width)
        if side not in by_side:
            shape = None if signed else _pattern(side, threat.order, max(height, width) + 1, like)
            size = torch.full((), side, device=like.device)
            by_side[side] = (Move(partial(_update, threat, size, shape), False),)
        iterations.append(by_side[side])

    def start(x: Tensor, key: Key) -> _State:
        region, (first, later) = threat._region(x), random.split(keys_for(key, x))
        z = _stripes(region, first) if signed else _tiles(threat, x, first)
        lowest = x.new_full(x.shape[:1], -math.inf)
        return _State(region, later, z, z, lowest, torch.zeros_like(lowest, dtype=torch.bool))

    return Search(start, [*iterations, (Move(partial(_accept), False),)])


def _accept(state: _State, reading: Reading) -> State:
    better, fooled = improves(reading, state.best_loss, state.fooled)
    return state._replace(
        best=pick(better, state.point, state.best),
        best_loss=torch.where(better, reading.loss, state.best_loss),
        fooled=fooled,
    )


def _update(
    threat: ThreatModel, side: Tensor, pattern: Tensor | None, state: _State, reading: Reading
) -> _State:
    state = _accept(state, reading)
    z = state.best
    draws = random.uniform(state.key, (5 + z.shape[1],)).to(z.dtype)
    up = draws[:, 5:, None, None].round()
    if pattern is None:
        inside = _mask(*_window(draws[:, 0:2], side, z), side, z)
        point = torch.lerp(z, torch.lerp(state.region[0], state.region[1], up), inside)
    else:
        point = _move_mass(threat, side, pattern, state.region[0], z, draws, 2 * up - 1)
    return state._replace(key=random.fold(state.key, 0), point=point)


def _stripes(region: Region, key: Key) -> Tensor:
    low, high = region
    return torch.where(random.uniform(key, (low.shape[1], 1, low.shape[3])) < 0.5, low, high)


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
    used, channels = wide(threat.size(delta), x), x.shape[1]
    if threat.order == 2:
        budget = ((threat.eps**2 - used**2).relu() / channels + norms(freed) ** 2).sqrt()
    else:
        budget = (threat.eps - used).relu() + channels * norms(freed)
    return _finish(threat, x, torch.addcmul(delta - freed, new, budget / (norms(new) + TINY)))


def _tiles(threat: ThreatModel, x: Tensor, key: Key) -> Tensor:
    _, channels, height, width = x.shape
    side = max(min(height // 5, width), 1)
    down, across = height // side, width // side
    pattern = _pattern(side, threat.order, side, x)
    draws = random.uniform(key, (channels + 1, down, across)).round()
    tiles = pattern[draws[:, :1].long()] * (2 * draws[:, 1:, :, :, None, None] - 1)
    delta = tiles.transpose(3, 4).reshape(-1, channels, down * side, across * side)
    spare_rows, spare_columns = height - down * side, width - across * side
    top, left = spare_rows // 2, spare_columns // 2
    padding = (left, spare_columns - left, top, spare_rows - top)
    return _finish(threat, x, torch.nn.functional.pad(delta, padding))


def _finish(threat: ThreatModel, x: Tensor, delta: Tensor) -> Tensor:
    if threat.order == 2:
        return torch.addcmul(x, delta, threat.eps / wide(threat.size(delta) + TINY, x)).clamp(0, 1)
    return threat.project(x + delta, x)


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
