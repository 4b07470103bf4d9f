"""Averaging the weights in the host's memory, after a step on a GPU."""

import torch
from torch import Tensor

from .. import tree
from ..tree import Tree
from ..tree.types import Batches
from ._state import State
from .frozen import with_frozen, without_frozen
from .objectives.protocols import Metrics
from .step.context import Context
from .step.stages import Step


def with_host_average(step: Step, context: Context, *, stacked: bool) -> Step:
    """A step that runs `step` on the state without its average, and updates the average itself."""

    def update(average: Tree, weights: Tree, settings: Tree, skipped: Tensor | None) -> Tree:
        ema = context.method(**settings).ema
        assert ema is not None
        new = ema.update(average, weights)
        return new if skipped is None else tree.where(skipped, average, new)

    def averaging_step(state: State, batches: Batches) -> tuple[State, Metrics]:
        if state.ema is None or state.key.is_cpu:
            return step(state, batches)
        old_scale = None if state.loss_scale is None else state.loss_scale.value.clone()
        new, metrics = step(state._replace(ema=None), batches)
        skipped = None
        if old_scale is not None and new.loss_scale is not None:
            skipped = new.loss_scale.value < old_scale  # The scale falls only after an overflow.

        weights = without_frozen((new.params, new.buffers), context.frozen)
        on_host = tree.map(
            lambda t: t.to("cpu", non_blocking=True), (weights, new.settings, skipped)
        )
        torch.cuda.current_stream(new.key.device).synchronize()
        average = without_frozen(state.ema, context.frozen)
        average = (tree.vmap(update) if stacked else update)(average, *on_host)
        _, old_buffers = state.ema
        return new._replace(ema=with_frozen(average, old_buffers)), metrics

    return averaging_step
