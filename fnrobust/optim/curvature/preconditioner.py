"""What a preconditioner is, and how one is made from a rule for a single layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ... import tree
from ...parallel import World
from ...tree import Tree
from ...tree.types import Weights
from ._layers import Layer
from .capture import Call, Captures


class Precondition(Protocol):
    def __call__(
        self, grads: Weights, state: Tree, captures: Captures | None = None
    ) -> tuple[Weights, Tree]: ...


class Preconditioner(NamedTuple):
    """Replaces the gradients of linear and 2-D convolution layers; the others pass through.

    With `loss_fn(params, tap) -> mean loss, aux`, a step is, outside autocast:

        loss, aux, grads, captures = capture(loss_fn, params)
        if step % preconditioner.period == 0:
            state = preconditioner.refresh(state, captures)
        grads, state = preconditioner.apply(world.mean(grads), state, captures)

    Attributes:
        period: The steps between refreshes.
        needs_captures: Whether `apply` reads the captures. If not, steps with no refresh can
            use `tree.value_and_grad` and pass none.
        init: `init(params) -> state`, which is also the reset. A layer's gradient passes
            through until a refresh has seen that layer.
        refresh: `refresh(state, captures) -> state`. It factorises matrices, which synchronises,
            so keep it out of a compiled or captured step. A layer whose captures are not
            finite, as after an overflow in float16, keeps its state.
        apply: `apply(grads, state, captures=None) -> grads, state`, for any unscaled gradient
            that is averaged over the processes. It compiles.
    """

    period: int
    needs_captures: bool
    init: Callable[[Weights], Tree]
    refresh: Callable[[Tree, Captures], Tree]
    apply: Precondition


class Factors(NamedTuple):
    """A layer's second moments over one batch.

    Attributes:
        a: That of its input patches.
        g: That of its output gradients.
        examples: Their number, over all processes.
        positions: The number of output positions in an example.
    """

    a: Tensor
    g: Tensor
    examples: int
    positions: int


class LayerRule(NamedTuple):
    """What a method does to one layer. The layer's state has a 0-d boolean field `ready`.

    Attributes:
        init: `init(layer, weight) -> state`.
        refresh: `refresh(layer, state, factors) -> state`.
        solve: `solve(layer, state, gradient matrix, calls) -> new matrix, state`.
        needs_calls: Whether `solve` reads the calls of the current batch.
    """

    init: Callable[[Layer, Tensor], Any]
    refresh: Callable[[Layer, Any, Factors], Any]
    solve: Callable[[Layer, Any, Tensor, list[Call]], tuple[Tensor, Any]]
    needs_calls: bool = False


def layerwise(
    layers: dict[str, Layer], rule: LayerRule, *, period: int, constrain_norm: bool, world: World
) -> Preconditioner:
    """The preconditioner that applies `rule` to each of the layers."""

    def init(params: Weights) -> Tree:
        return {name: rule.init(layer, params[layer.weight]) for name, layer in layers.items()}

    def refresh(state: Tree, captures: Captures) -> Tree:
        state = dict(state)
        for name, layer in layers.items():
            if name not in captures:
                continue
            inputs = layer.factor_inputs(captures[name])
            output_grads = layer.output_grads(captures[name])
            moments = world.mean(
                [v.mT @ v / v.shape[1] for v in (inputs, output_grads.flatten(1, 2))]
            )
            finite = tree.all_finite(moments)
            a, g = (torch.where(finite, moment, 0.0) for moment in moments)
            examples, positions = output_grads.shape[1:3]
            new = rule.refresh(layer, state[name], Factors(a, g, examples * world.size, positions))
            state[name] = tree.map(Tensor.contiguous, tree.where(finite, new, state[name]))
        return state

    def apply(
        grads: Weights, state: Tree, captures: Captures | None = None
    ) -> tuple[Weights, Tree]:
        if rule.needs_calls and captures is None:
            raise TypeError("EKFAC within a batch needs that batch's captures at every step.")
        state = dict(state)
        solved: Weights = {}
        unready: Weights = {}  # For each parameter, whether no refresh has seen its layer yet.
        for name, layer in layers.items():
            calls = [] if captures is None else captures.get(name, [])
            if rule.needs_calls and not calls:
                continue
            matrix, state[name] = rule.solve(layer, state[name], layer.matrix(grads), calls)
            is_unready = ~state[name].ready
            for param, grad in layer.tensors(matrix, grads).items():
                solved[param], unready[param] = grad, is_unready
        if constrain_norm and solved:
            products = [torch.where(unready[k], 0.0, (grads[k] * solved[k]).sum()) for k in solved]
            total = torch.stack(products).sum()
            scale = torch.where(total > 0, total.rsqrt(), 1.0)
            solved = {k: grad * scale for k, grad in solved.items()}
        # The result of `where` has the layout of the original gradient, such as channels-last.
        solved = {k: torch.where(unready[k], grads[k], grad) for k, grad in solved.items()}
        return {**grads, **solved}, state

    return Preconditioner(period, rule.needs_calls, init, refresh, apply)
