"""A step of a layer in autograd's graph."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.intercept import values_only, without_overrides
from ._calls import Layer
from ._prepared import Prepared
from ._unseen import History, is_mislaid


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
    _nans: dict[tuple[torch.dtype, torch.device], Tensor] = field(default_factory=dict)

    def blank(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A tensor of NaNs that takes no memory, and is no view as far as autograd knows."""
        kind = like.dtype, like.device
        if kind not in self._nans:
            self._nans[kind] = like.new_full((), torch.nan)
        return self._nans[kind].expand(shape).data


class Request(NamedTuple):
    """How to make a step's output. Unless it is made `now`, it gets a shape and no values."""

    layer: Layer
    history: History
    within: Pass
    mislaid: bool
    in_place: bool
    now: bool


class Node(torch.autograd.Function):
    """`apply(request, previous, *request.layer)`, where `previous` is the output that it joins.

    It has two ways back. The short one goes straight to the inputs of the whole layer. The long
    one is the graph that torch would have built: to `previous`, by torch's own operations. That is
    taken whenever anything could tell the two apart.
    """

    @staticmethod
    def forward(ctx: Any, request: Request, previous: Any, *fields: Any) -> Tensor:
        layer = request.layer
        if request.now:
            with values_only():
                output = layer.compute(request.within.prepared)
        else:
            output = request.within.blank(layer.x, layer.shape)
        if request.in_place:
            ctx.mark_dirty(previous)
            previous.data, output = output, previous
        if any(ctx.needs_input_grad):
            _keep(ctx, request, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        names = ("request", "previous", *ctx.layer._fields)
        if grad is None:
            return (None,) * len(names)
        wanted = {name for name, needed in zip(names, ctx.needs_input_grad, strict=True) if needed}
        history, within = ctx.history, ctx.within
        if not within.running:
            wanted -= ctx.constants
        with without_overrides():
            saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            output = saved.pop("output", None)
            layer = ctx.layer._replace(**saved)
            if torch.is_grad_enabled() or within.running or history.is_watched:
                output = output if history.revealed is None else history.revealed
                found = layer.step_gradients(history.place[1], grad, output, wanted)
            else:
                found = layer.gradients(grad, output, wanted - {"previous"}, within.prepared)
            for name in ctx.contiguous & wanted:
                if found.get(name) is not None:
                    found[name] = found[name].contiguous()
        return tuple(found.get(name) if name in wanted else None for name in names)


def _keep(ctx: Any, request: Request, output: Tensor) -> None:
    layer = request.layer
    tensors = {name: t for name, t in layer._asdict().items() if isinstance(t, Tensor)}
    saved = layer.to_save(output)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    ctx.saved_names, ctx.layer = list(saved), layer._replace(**dict.fromkeys(tensors))
    ctx.history, ctx.within = request.history, request.within
    parameters = {name for name, t in tensors.items() if isinstance(t, nn.Parameter)}
    ctx.constants = parameters - {"x", "residual"} if request.within.fixed else set()
    # These gradients may reach the model's own code, so they get the layout that torch's have.
    ctx.contiguous = set()
    if request.mislaid and not is_mislaid(layer.x):
        ctx.contiguous.add("x")
    if request.mislaid and layer.weight is not None and not layer.weight.is_leaf:
        ctx.contiguous.add("weight")
