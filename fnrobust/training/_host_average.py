"""Averaging the weights in the host's memory, after a step on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from .. import tree
from ..tree import Tree
from ._state import Method, State
from .frozen import sharing, without
from .objectives.protocols import Metrics
from .stages import Batches


def averaging_on_host(
    step: Callable[..., Any], method: Callable[..., Method], stacked: bool, frozen: frozenset[str]
) -> Callable[..., Any]:
    """`step`, which is given the state without its average. The average is updated here."""

    def update(average: Tree, weights: Tree, settings: Tree, scales: Tree) -> Tree:
        ema = method(**settings).ema
        assert ema is not None
        new = ema.update(average, weights)
        # The scale falls just when float16 has skipped the step.
        return new if scales is None else tree.where(scales[1] < scales[0], average, new)

    def stepped(state: State, batches: Batches) -> tuple[State, Metrics]:
        if state.ema is None or state.key.is_cpu:
            return step(state, batches)
        before = None if state.loss_scale is None else state.loss_scale.value.clone()
        new, metrics = step(state._replace(ema=None), batches)
        scales = None if before is None else (before, new.loss_scale.value)
        wanted = without((new.params, new.buffers), frozen), new.settings, scales
        copied = tree.map(lambda t: t.to("cpu", non_blocking=True), wanted)
        torch.cuda.current_stream(new.key.device).synchronize()
        average = (tree.vmap(update) if stacked else update)(without(state.ema, frozen), *copied)
        return new._replace(ema=sharing(average, state.ema[1])), metrics

    return stepped
