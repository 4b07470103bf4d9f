"""Any search at a fixed radius, made into one for the smallest radius that fools the model.

The search runs in its own ball, and the model sees its perturbation scaled down. When that fools
the model, the scale falls in ever longer steps until it no longer does. The search then goes on
just inside the smallest scale that fooled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..rows import per_row, where_rows
from ..searches import Move, Reading, Search, State, map_moves, none_fooled
from ..tree.types import Key

# The steps by which the scale falls, as shares of it.
_SHORTEST = 0.004
_LONGEST = 0.25


class _Shrinking(NamedTuple):
    x: Tensor
    inner: State
    point: Tensor
    best: Tensor  # The last point that fooled the model, or else the clean image.
    scale: Tensor  # Of that point.
    step: Tensor
    retracing: Tensor  # The point is the inner search's best at a new scale, and not its next.
    fooled: Tensor  # Never true, since a point that fools does not end this search.


def shrinking(search: Search) -> Search:
    """From a completed search whose state has `best_loss`, as APGD, annealing and Square do."""

    def start(x: Tensor, key: Key) -> _Shrinking:
        inner = search.start(x, key)
        one = x.new_ones(len(x))
        return _Shrinking(
            x=x,
            inner=inner,
            point=x.lerp(inner.point, 1 - _SHORTEST),
            best=x,
            scale=one,
            step=_SHORTEST * one,
            retracing=torch.zeros_like(one, dtype=torch.bool),
            fooled=none_fooled(x),
        )

    def wrapped(move: Move) -> Move:
        return move._replace(update=partial(_update, move.update), greedy=False)

    return Search(start, map_moves(wrapped, search), search.loss, keeps_best=True)


def _update(
    update: Callable[[State, Reading], State], state: _Shrinking, reading: Reading
) -> _Shrinking:
    fooled, inner = reading.fooled, state.inner
    assert fooled is not None
    # A new point that fools becomes the inner best. A retraced one only gives that a new loss.
    best_loss = torch.where(fooled, -math.inf, inner.best_loss)
    best_loss = torch.where(state.retracing, reading.loss, best_loss)
    loss = torch.where(state.retracing, -math.inf, reading.loss)
    inner_reading = reading._replace(loss=loss, fooled=state.fooled)
    inner = update(inner._replace(best_loss=best_loss), inner_reading)

    scale = torch.where(fooled, state.scale * (1 - state.step), state.scale)
    retracing = fooled | (state.step > _SHORTEST)
    step = torch.where(fooled, (2 * state.step).clamp_max(_LONGEST), _SHORTEST)
    unscaled = where_rows(retracing, inner.best, inner.point)
    return state._replace(
        inner=inner,
        point=state.x.lerp(unscaled, per_row(scale * (1 - step), state.x)),
        best=where_rows(fooled, state.point, state.best),
        scale=scale,
        step=step,
        retracing=retracing,
    )


class _ToItsEnd(NamedTuple):
    inner: State
    point: Tensor
    best: Tensor  # The inner search's best point if that fools the model, or else the clean image.
    fooled: Tensor  # Never true.


def to_its_end(search: Search) -> Search:
    """In place of `shrinking` where pixels are counted, as scaling leaves their number as it is.

    The completed search keeps to its own radius, and offers only a point that fools the model.
    """

    def start(x: Tensor, key: Key) -> _ToItsEnd:
        inner = search.start(x, key)
        return _ToItsEnd(inner, inner.point, best=x, fooled=none_fooled(x))

    def wrapped(move: Move) -> Move:
        return move._replace(update=partial(_go_on, move.update), greedy=False)

    return Search(start, map_moves(wrapped, search), search.loss, keeps_best=True)


def _go_on(
    update: Callable[[State, Reading], State], state: _ToItsEnd, reading: Reading
) -> _ToItsEnd:
    inner = update(state.inner, reading)
    best = where_rows(inner.fooled, inner.best, state.best)
    return state._replace(inner=inner, point=inner.point, best=best)
