"""Any search, made into one for 8-bit images.

The search goes on in floats, but within the radius the model sees each point rounded. So the
rounding has the derivative 1, and a point counts as fooling only if its rounded form does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..rows import where_rows
from ..searches import Move, Reading, Search, State, map_moves
from ..threats import ThreatModel, round_within
from ..tree.types import Key

_INSIDE = 1.001  # In radii. Some searches also look further out, at points that cannot count.


class _Rounding(NamedTuple):
    x: Tensor
    inner: State
    point: Tensor

    @property
    def best(self) -> Tensor:
        return self.inner.best

    @property
    def fooled(self) -> Tensor:
        return self.inner.fooled


def through_rounding(search: Search, threat: ThreatModel) -> Search:
    """From a completed search. Its `best` is in floats, and `round_within` gives the image."""

    def start(x: Tensor, key: Key) -> _Rounding:
        return _rounded(threat, x, search.start(x, key))

    def wrapped(move: Move) -> Move:
        return move._replace(update=partial(_update, threat, move.update), greedy=False)

    return search._replace(start=start, iterations=map_moves(wrapped, search))


def _update(
    threat: ThreatModel,
    update: Callable[[State, Reading], State],
    state: _Rounding,
    reading: Reading,
) -> _Rounding:
    return _rounded(threat, state.x, update(state.inner, reading))


def _rounded(threat: ThreatModel, x: Tensor, inner: State) -> _Rounding:
    z = inner.point
    inside = threat.relative_size(z - x) <= _INSIDE
    return _Rounding(x, inner, where_rows(inside, round_within(threat, z, x), z))
