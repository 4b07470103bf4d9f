"""The step of several stacked models, in which the attack's pass is compiled once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..speed.compile import compiled
from ..tree.memory import overwrite
from ._forward import Outputs
from ._state import State
from .objectives.protocols import Metrics
from .stages import Batches, Stages


def stacked_step(stages: Stages, backend: str | None, donate: bool) -> Callable[..., Any]:
    """`vmap(stages.step)`. With a backend, each stage but the attack's own loop is compiled."""
    if backend is not None:
        stages = replace(stages, passes=replace(stages.passes, written_out=True))
    load, attack, descend, remember = (
        tree.vmap(stage) for stage in (stages.load, stages.attack, stages.descend, stages.remember)
    )
    if backend is not None:
        load, descend = compiled(load, backend), compiled(descend, backend)
        setattr(stages, "logits", _from_within_vmap(stages.logits, backend))  # noqa: B010

    def step(state: State, batches: Batches) -> tuple[State, Metrics]:
        keys, loaded = load(state.key, state.step, state.settings, batches)
        attacked = attack(state, loaded)
        new, metrics = remember(attacked, descend(state, attacked, keys))
        return (overwrite(state, new) if donate else new), metrics

    return step


def _from_within_vmap(logits: Callable[..., Outputs], backend: str) -> Callable[..., Outputs]:
    """Compiled code cannot be called under vmap. So step out of it, to a compiled vmap."""

    def mapped(form: Any, weights: Any, x: Tensor, key: Tensor, train: bool, layer: Any) -> Outputs:
        return tree.vmap(lambda *each: logits(form, *each, None, train, layer))(weights, x, key)

    fast = compiled(mapped, backend)

    def call(
        form: Any, weights: Any, x: Tensor, key: Tensor, scale: None, train: bool, layer: Any
    ) -> Outputs:
        flat, build = tree.flatten(weights)

        def whole(x: Tensor, key: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
            return tuple(tree.leaves(fast(form, build(flat), x, key, train, layer)))

        graph = _Graph(whole, x.requires_grad and torch.is_grad_enabled())
        found = _Outside.apply(graph, x, key, *flat)
        return found[0], found[1] if len(found) > 1 else None

    return call


class _Graph:
    """A pass of all the members, which keeps its own graph for the gradient of the images."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], differentiated: bool) -> None:
        self.function, self.differentiated = function, differentiated

    def forward(self, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        self.x = x.detach().requires_grad_(self.differentiated)
        with torch.set_grad_enabled(self.differentiated):
            self.outputs = self.function(self.x, *rest)
        return tuple(output.detach() for output in self.outputs)

    def backward(self, *grads: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.outputs, self.x, grads)


class _Outside(torch.autograd.Function):
    """Under vmap, gives the whole stacked tensors to a `_Graph`, or to its `backward`."""

    @staticmethod
    def forward(graph: Any, *tensors: Tensor) -> Any:
        raise NotImplementedError("This is called under vmap alone.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.graph, ctx.count = inputs[0], len(inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Outside.apply(ctx.graph.backward, *grads), *[None] * (ctx.count - 2)

    @staticmethod
    def vmap(info: Any, axes: Any, graph: Any, *tensors: Tensor) -> Any:
        whole = [
            t.expand(info.batch_size, *t.shape) if axis is None else t.movedim(axis, 0)
            for t, axis in zip(tensors, axes[1:], strict=True)
        ]
        outputs = (graph.forward if isinstance(graph, _Graph) else graph)(*whole)
        return outputs, (0,) * len(outputs)
