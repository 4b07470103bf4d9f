"""Any search at a fixed radius, made into one for the smallest radius that fools the model.

The search runs in its own ball, and the model sees its perturbation scaled down. When that fools
the model, the scale falls in ever longer steps until it no longer does. The search then goes on
just inside the smallest scale that fooled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tree.types import Key
from .rows import pick, wide
from .score import Reading
from .search import Move, Search, State

_SHORTEST, _LONGEST = 0.004, 0.25  # Steps, as shares of the scale.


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
        inner, one = search.start(x, key), x.new_ones(len(x))
        point = x.lerp(inner.point, 1 - _SHORTEST)
        return _Shrinking(x, inner, point, x, one, _SHORTEST * one, one < 0, one < 0)

    iterations: Any = search.iterations
    distinct = {id(move): move for moves in iterations for move in moves}
    wrapped = {
        number: Move(partial(_update, move.update), move.gradient, move.look)
        for number, move in distinct.items()
    }
    iterations = [tuple(wrapped[id(move)] for move in moves) for moves in iterations]
    return Search(start, iterations, search.loss, keeps_best=True)


def _update(
    update: Callable[[State, Reading], State], state: _Shrinking, reading: Reading
) -> _Shrinking:
    fooled, inner = reading.fooled, state.inner
    assert fooled is not None
    # A new point that fools becomes the inner best. A retraced one only gives that a new loss.
    best_loss = torch.where(
        state.retracing, reading.loss, inner.best_loss.where(~fooled, -math.inf)
    )
    loss = reading.loss.where(~state.retracing, -math.inf)
    inner = update(
        inner._replace(best_loss=best_loss), reading._replace(loss=loss, fooled=state.fooled)
    )
    scale = torch.where(fooled, state.scale * (1 - state.step), state.scale)
    retracing = fooled | (state.step > _SHORTEST)
    step = torch.where(fooled, (2 * state.step).clamp_max(_LONGEST), _SHORTEST)
    unscaled = pick(retracing, inner.best, inner.point)
    return state._replace(
        inner=inner,
        point=state.x.lerp(unscaled, wide(scale * (1 - step), state.x)),
        best=pick(fooled, state.point, state.best),
        scale=scale,
        step=step,
        retracing=retracing,
    )
