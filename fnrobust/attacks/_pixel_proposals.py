"""The candidates of random search under L0 and patches, after Sparse-RS (Croce et al. 2022).

A candidate follows from the best image alone, since its changes show which positions it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import random
from ..tree.types import Key
from ._proposals import _search, _State
from .rows import largest, over_channels
from .score import Reading
from .search import Search, record
from .threat import bounds

if TYPE_CHECKING:
    from .pixels import Patch, Pixels

_REPLACED = 0.375  # Times Square's area, so that the share of positions begins at 0.3.
_MOVES = 0.25  # The share of a patch's queries that move it.


def pixel_search(threat: Pixels, like: Tensor, areas: Sequence[float]) -> Search:
    """Give up a share of the positions, and at least one, for others with a corner's colour."""
    return _searched(_replace_pixels, threat, like, areas)


def patch_search(threat: Patch, like: Tensor, areas: Sequence[float]) -> Search:
    """Move the patch, or paint a square within it with a corner's colour."""
    return _searched(_change_patch, threat, like, areas)


def _searched(
    propose: Callable[..., Tensor], threat: Pixels, like: Tensor, areas: Sequence[float]
) -> Search:
    levels = sorted(set(areas))

    def update(level: int) -> partial[_State]:
        return partial(_update, propose, threat, like.new_full((), levels[level]))

    places = [levels.index(area) for area in areas]
    return _search(lambda x, key: ((x,), threat.sample(key, x)), update, places)


def _update(
    propose: Callable[..., Tensor], threat: Pixels, area: Tensor, state: _State, reading: Reading
) -> _State:
    state = record(state, reading)
    point = propose(threat, area, state.region[0], state.best, state.key)
    return state._replace(key=random.fold(state.key, 0), point=point)


def _replace_pixels(threat: Pixels, area: Tensor, x: Tensor, z: Tensor, key: Key) -> Tensor:
    channels, pixels = x.shape[1], x.shape[2] * x.shape[3]
    draws = random.uniform(key, (channels + pixels,)).to(x.dtype)
    luck = draws[:, channels:].reshape(-1, 1, *x.shape[2:])
    held = over_channels((z - x).abs()) != 0
    kept = held & (luck > _REPLACED * area) & (-luck < largest(torch.where(held, -luck, -1)))
    low, high = bounds(threat, x)
    # The farther end of a channel's range is the likelier, so a query seldom changes nothing.
    colour = _ends(draws[:, :channels, None, None] * (high - low) > x - low, low, high, x)
    return torch.where(kept, z, torch.where(threat.support(luck + kept), colour, x))


def _change_patch(threat: Patch, area: Tensor, x: Tensor, z: Tensor, key: Key) -> Tensor:
    draws = random.uniform(key, (3 + x.shape[1],)).to(x.dtype)[:, :, None, None]
    side, moves = threat.whole_radius(x), draws[:, :1] < _MOVES
    brush = (area.sqrt() * side).round().clamp_min(1)
    corner, stroke = [], []
    for axis, at in enumerate(threat.corner(over_channels((z - x).abs())), 2):
        length, draw = x.shape[axis], draws[:, axis - 1 : axis]
        jump = ((2 * draw - 1) * (area.sqrt() * length).clamp_min(1.5)).round() * moves
        to = (at + jump).clamp(max=length - side).clamp(min=0)
        lines = torch.arange(length, device=x.device).view(-1, *[1] * (3 - axis))
        z = z.gather(axis, ((lines + (at - to).long()) % length).expand_as(z))
        corner.append(to)
        stroke.append(to + (draw * (side - brush + 1)).floor())
    painted = threat.window(stroke[0], stroke[1], brush, x) & ~moves
    z = torch.where(painted, _ends(draws[:, 3:] > 0.5, *bounds(threat, x), x), z)
    return torch.where(threat.window(corner[0], corner[1], side, x), threat.clamp_to_box(z), x)


def _ends(up: Tensor, low: Any, high: Any, like: Tensor) -> Tensor:
    return torch.where(up, high, low).to(like.dtype)
