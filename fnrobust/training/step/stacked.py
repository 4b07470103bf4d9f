"""The step of several stacked models, in which the attack's pass is compiled once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...speed.compile import compiled
from ...speed.quick import Form
from ...tree import Tree
from ...tree.memory import overwrite
from ...tree.types import Batches, Key
from .._state import State
from ..objectives.protocols import Metrics
from .context import Context
from .forward import Features, Outputs
from .stages import Stages, Step, make_stages


def stacked_step(context: Context, backend: str | None, *, in_place: bool) -> Step:
    """The step under `vmap`. With a backend, all but the attack's own loop is compiled."""
    if backend is None:
        single = make_stages(context)
    else:
        context = replace(context, model=replace(context.model, written_out=True))
        single = make_stages(context, {"attack_pass": partial(_compiled_under_vmap, backend)})
    load, descend = tree.vmap(single.load), tree.vmap(single.descend)
    if backend is not None:
        load, descend = compiled(load, backend), compiled(descend, backend)
    stages = Stages(load, tree.vmap(single.attack), descend, tree.vmap(single.remember))

    def step(state: State, batches: Batches) -> tuple[State, Metrics]:
        new, metrics = stages.step(state, batches)
        return (overwrite(state, new) if in_place else new), metrics

    return step


def _compiled_under_vmap(
    backend: str, attack_pass: Callable[..., Outputs]
) -> Callable[..., Outputs]:
    """`attack_pass`, compiled, for an attack whose loop runs under vmap.

    Compiled code cannot be called under vmap. So each pass leaves it, and calls a compiled vmap.
    """

    def all_members(
        form: Form, weights: Tree, x: Tensor, key: Key, train: bool, features: Features
    ) -> Outputs:
        def one_member(weights: Tree, x: Tensor, key: Key) -> Outputs:
            return attack_pass(form, weights, x, key, None, train, features)

        return tree.vmap(one_member)(weights, x, key)

    compiled_pass = compiled(all_members, backend)

    def run_pass(
        form: Form, weights: Tree, x: Tensor, key: Key, scale: None, train: bool, features: Features
    ) -> Outputs:
        flat_weights, build = tree.flatten(weights)

        def flat_pass(x: Tensor, key: Key, *flat: Tensor) -> tuple[Tensor, ...]:
            return tuple(tree.leaves(compiled_pass(form, build(flat), x, key, train, features)))

        stacked = _StackedPass(flat_pass, needs_grad=x.requires_grad and torch.is_grad_enabled())
        outputs = _OutsideVmap.apply(stacked.forward, stacked.backward, x, key, *flat_weights)
        return outputs[0], None if features is False else outputs[1]

    return run_pass


class _StackedPass:
    """A pass of all the members, which keeps its own autograd graph for the images' gradient."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *, needs_grad: bool) -> None:
        self.function = function
        self.needs_grad = needs_grad

    def forward(self, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        self.x = x.detach().requires_grad_(self.needs_grad)
        with torch.set_grad_enabled(self.needs_grad):
            self.outputs = self.function(self.x, *rest)
        return tuple(output.detach() for output in self.outputs)

    def backward(self, *grads: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.outputs, self.x, grads)


class _OutsideVmap(torch.autograd.Function):
    """`apply(function, backward, *tensors)` under vmap gives `function` the whole stacked tensors.

    Only the first tensor has a gradient, which `backward` computes outside vmap too.
    """

    @staticmethod
    def forward(function: Any, backward: Any, *tensors: Tensor) -> Any:
        raise NotImplementedError("This is called under vmap alone.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.pull_back, *tensors = inputs
        ctx.other_tensors = len(tensors) - 1

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x_grad,) = _OutsideVmap.apply(ctx.pull_back, None, *grads)
        return None, None, x_grad, *[None] * ctx.other_tensors

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, backward: Any, *tensors: Tensor) -> Any:
        stacked = [
            t.expand(info.batch_size, *t.shape) if axis is None else t.movedim(axis, 0)
            for t, axis in zip(tensors, axes[2:], strict=True)
        ]
        outputs = function(*stacked)
        return outputs, (0,) * len(outputs)
