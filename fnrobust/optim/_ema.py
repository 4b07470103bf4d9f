"""An exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from ..errors import check_range, unknown
from ..tree import Leaves, Scalar, Tree
from ._arithmetic import lerp
from ._schedules import Schedule

_KINDS = ("constant", "ramp", "scaled")


class Average(NamedTuple):
    """`init(weights) -> average` and `update(average, weights) -> average`, over any tree."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree], Tree]


def ema(decay: Scalar) -> Average:
    """v ← decay·v + (1 − decay)·w, starting from v = w. Integer leaves are copied.

    A decay of 0 copies exactly and 1 holds exactly, so that every variant is a schedule for
    the decay: see `ema_schedule`. Average the buffers with the parameters.
    """
    check_range("The EMA's decay", decay, at_least=0, at_most=1)

    def update(average: Tree, weights: Tree) -> Tree:
        old = tree.leaves(average)
        result, build = tree.flatten(weights)
        groups: dict[torch.dtype, list[int]] = {}
        for i, leaf in enumerate(result):
            groups.setdefault(leaf.dtype, []).append(i)
        for dtype, places in groups.items():
            new = Leaves([result[i] for i in places])
            if dtype.is_floating_point:
                share = 1 - decay
                if isinstance(share, Tensor):
                    share = share.to(dtype)
                new = lerp(Leaves([old[i] for i in places]), new, share)
            else:
                new = new.copy()
            for i, leaf in zip(places, new.tensors, strict=True):
                result[i] = leaf
        return build(result)

    return Average(lambda weights: tree.map(torch.clone, weights), update)


def ema_schedule(
    decay: float,
    kind: str = "constant",
    *,
    epochs: int,
    steps_per_epoch: int,
    batch_size: int,
    every: int = 1,
    warmup_steps: int = 0,
) -> Schedule:
    """The decay for `ema` at each step, counted from 0.

    Args:
        kind: "constant". "ramp" (Wang et al. 2023): min(decay, (1 + t)/(10 + t)), t steps after
            the warm-up. "scaled" (TrojanZoo): 1 − min(1, (1 − decay)·batch_size·every/epochs),
            with one more copy at the first update after the warm-up.
        batch_size: The total over all processes.
        every: Update at steps 0, `every`, 2·`every`, … of each epoch, and hold between them.
        warmup_steps: Updates copy the weights for this many steps.
    """
    if kind not in _KINDS:
        raise unknown("kind of EMA", kind, _KINDS)
    check_range("The EMA's decay", decay, at_least=0, at_most=1)
    check_range("The EMA's interval", every, at_least=1)
    check_range("The EMA's warm-up", warmup_steps, at_least=0)

    def schedule(step: int) -> float:
        within = step % steps_per_epoch
        if within % every:
            return 1.0
        if step < warmup_steps:
            return 0.0
        if kind == "ramp":
            return min(decay, (1 + step - warmup_steps) / (10 + step - warmup_steps))
        if kind == "scaled":
            # An epoch's first update follows the last one of the epoch before more closely.
            since_last_update = every if within else (steps_per_epoch - 1) % every + 1
            if step - since_last_update < warmup_steps:
                return 0.0
            return 1 - min(1.0, (1 - decay) * batch_size * every / epochs)
        return decay

    return schedule
