"""A step of a layer in autograd's graph."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...torch_internals.intercept import values_only, without_overrides
from ._calls import Layer
from ._prepared import Prepared
from ._unseen import History, is_mislaid

_DIFFERENTIABLE = ("x", "weight", "bias", "norm_weight", "norm_bias", "residual")


@dataclass
class Pass:
    """What the steps of one forward pass share.

    Attributes:
        fixed: The caller wants no gradient for a `Parameter`.
        running: A backward pass now would be one that the model's own code has asked for.
    """

    prepared: Prepared
    fixed: bool
    running: bool = True
    _blanks: dict[Hashable, Tensor] = field(default_factory=dict)

    def blank(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A tensor of NaNs that takes no memory, and is no view as far as autograd knows."""
        kind = like.dtype, like.device, shape
        if kind not in self._blanks:
            self._blanks[kind] = like.new_full((), torch.nan).expand(shape)
        return self._blanks[kind].data


class Request(NamedTuple):
    """How to make a step's output. Unless it is made `now`, it gets a shape and no values."""

    layer: Layer
    history: History
    within: Pass
    mislaid: bool
    in_place: bool
    now: bool


def output_of(request: Request, previous: Tensor | None) -> Tensor:
    """The output of a step, which joins `previous` or else begins a layer."""
    if not (torch.is_grad_enabled() or request.in_place):
        return _made(request)
    inputs = {} if previous is None else {"previous": previous}
    for name in _DIFFERENTIABLE:
        tensor = getattr(request.layer, name, None)
        if tensor is not None and tensor.requires_grad:
            inputs[name] = tensor
    return _Node.apply(request, inputs, *inputs.values())


def _made(request: Request) -> Tensor:
    if not request.now:
        return request.within.blank(request.layer.x, request.layer.shape)
    with values_only():
        return request.layer.compute(request.within.prepared)


class _Node(torch.autograd.Function):
    """It has two ways back. The short one goes straight to the inputs of the whole layer.

    The long one is the graph that torch would have built: to the previous step, by torch's own
    operations. That is taken whenever anything could tell the two apart.
    """

    @staticmethod
    def forward(ctx: Any, request: Request, inputs: dict[str, Tensor], *tensors: Tensor) -> Tensor:
        layer, history, within, mislaid, in_place, _ = request
        output = _made(request)
        if in_place:
            inputs["previous"].data = output
            output = inputs["previous"]
            ctx.mark_dirty(output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*layer.to_save(output))
        ctx.layer, ctx.history, ctx.within = layer.without_activations(), history, within
        ctx.names = list(inputs)
        # These gradients may reach the model's own code, so they get the layout that torch's have.
        ctx.contiguous = []
        if mislaid and not is_mislaid(layer.x):
            ctx.contiguous.append("x")
        if mislaid and "weight" in inputs and not inputs["weight"].is_leaf:
            ctx.contiguous.append("weight")
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (2 + len(ctx.names))
        history, within, wanted = ctx.history, ctx.within, set(ctx.names)
        if within.fixed and not within.running:
            held = {name: getattr(ctx.layer, name, None) for name in wanted}
            wanted = {name for name in wanted if not isinstance(held[name], nn.Parameter)}
        with without_overrides():
            x, output = ctx.saved_tensors
            layer = ctx.layer._replace(x=x)
            if torch.is_grad_enabled() or within.running or history.is_watched:
                output = output if history.kept is None else history.kept
                found = layer.step_gradients(history.place[1], grad, output, wanted)
            else:
                found = layer.gradients(grad, output, wanted - {"previous"}, within.prepared)
            for name in ctx.contiguous:
                if found.get(name) is not None:
                    found[name] = found[name].contiguous()
        return None, None, *(found.get(name) if name in wanted else None for name in ctx.names)
