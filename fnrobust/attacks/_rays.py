"""RayS (Chen and Gu 2020): a search under Linf that reads only whether a point fools the model.

It holds a sign for each pixel, and the least radius at which clip(x + radius·signs) fooled the
model. It flips one block of signs, and keeps the flip if that radius still fools. After each round
over the blocks, their size halves. Unlike the authors' bisection, the radius then falls in steps
that double while they succeed, since most flips gain little.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..rows import per_row, where_rows
from ..searches import Move, Reading, Search, none_fooled
from ..threats import ThreatModel, widest_radius
from ..tree.types import Key
from .budget import Budget

# The steps by which the radius falls, as shares of it.
_SHORTEST = 0.004
_LONGEST = 0.25


class _State(NamedTuple):
    x: Tensor
    point: Tensor
    best: Tensor  # The nearest point that fooled the model, or else the clean image.
    fooled: Tensor  # Whether that lies within the threat model.
    signs: Tensor  # Those of `best`.
    radius: Tensor  # That of `best`, or else the widest.
    tried_signs: Tensor  # Those of `point`.
    step: Tensor  # By which the radius of `point` is smaller. It is 0 if a block was flipped.
    blocks: Tensor  # How many the image is cut into.
    block: Tensor  # The next to flip.


def rays_for_evaluation(threat: ThreatModel, budget: Budget) -> Search:
    if threat.order != math.inf:
        raise InputError(f"RayS is an attack under linf, but the norm is {threat.norm}.")
    pixels = budget.like[0].numel()
    places = torch.arange(pixels, device=budget.like.device).view(budget.like.shape[1:])

    def start(x: Tensor, key: Key) -> _State:
        signs, radius = torch.ones_like(x), widest_radius(threat, x)
        first = torch.zeros(len(x), dtype=torch.int64, device=x.device)
        return _State(
            x=x,
            point=threat.clamp_to_box(x + per_row(radius, x)),
            best=x,
            fooled=none_fooled(x),
            signs=signs,
            radius=radius,
            tried_signs=signs,
            step=torch.zeros_like(radius),
            blocks=first + 1,
            block=first,
        )

    def update(state: _State, reading: Reading) -> _State:
        x, fooled = state.x, reading.fooled
        assert fooled is not None
        signs = where_rows(fooled, state.tried_signs, state.signs)
        radius = torch.where(fooled, state.radius * (1 - state.step), state.radius)
        arrived = fooled & (threat.relative_size(state.point - x) <= 1) & budget.stops

        step = torch.where(fooled, (2 * state.step).clamp(_SHORTEST, _LONGEST), state.step / 4)
        flips = step < _SHORTEST
        step = torch.where(flips, 0.0, step)

        in_block = places * per_row(state.blocks, x) // pixels == per_row(state.block, x)
        tried_signs = torch.where(in_block & per_row(flips, x), -signs, signs)
        block = state.block + flips
        round_is_over = block == state.blocks
        finer = torch.where(state.blocks < pixels, (2 * state.blocks).clamp_max(pixels), 1)
        return _State(
            x=x,
            point=threat.clamp_to_box(x + per_row(radius * (1 - step), x) * tried_signs),
            best=where_rows(fooled & ~state.fooled, state.point, state.best),
            fooled=state.fooled | arrived,
            signs=signs,
            radius=radius,
            tried_signs=tried_signs,
            step=step,
            blocks=torch.where(round_is_over, finer, state.blocks),
            block=torch.where(round_is_over, 0, block),
        )

    return Search(start, [Move(update, gradient=0)] * budget.steps, keeps_best=True)
