"""A step of a fused layer as a node in autograd's graph."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....torch_internals.intercept import ValuesOnly, without_overrides
from ..layers import Layer
from ..layers.weight_cache import WeightCache
from ._lazy import StepRecord, should_be_contiguous

_DIFFERENTIABLE_FIELDS = ("x", "weight", "bias", "norm_weight", "norm_bias", "residual")


@dataclass
class ForwardPass:
    """What the steps of one forward pass share.

    Attributes:
        fixed_weights: The caller wants no gradient for a `Parameter`.
        running: A backward pass now would be one that the model's own code has asked for.
    """

    cache: WeightCache
    fixed_weights: bool
    running: bool = True
    _placeholders: dict[Hashable, Tensor] = field(default_factory=dict)

    def placeholder(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A tensor of NaNs that takes no memory, and is no view as far as autograd knows."""
        kind = like.dtype, like.device, shape
        if kind not in self._placeholders:
            self._placeholders[kind] = like.new_full((), torch.nan).expand(shape)
        return self._placeholders[kind].data


class StepCall(NamedTuple):
    """A call of the model's that begins a layer or joins one.

    Attributes:
        layer: With this step as its last.
        should_be_contiguous: Torch's output would be contiguous.
        previous: The output of the step that it joins, if any.
        in_place: It overwrites `previous`.
    """

    layer: Layer
    record: StepRecord
    should_be_contiguous: bool
    previous: Tensor | None = None
    in_place: bool = False


def output_of(call: StepCall, forward_pass: ForwardPass, *, deferred: bool) -> Tensor:
    """A step's output, in autograd's graph. If it is `deferred`, it has a shape and no values."""
    if deferred:
        values = forward_pass.placeholder(call.layer.x, call.layer.shape)
    else:
        with ValuesOnly():
            values = call.layer.compute(forward_pass.cache)
    if not (torch.is_grad_enabled() or call.in_place):
        return values
    inputs = {} if call.previous is None else {"previous": call.previous}
    for name in _DIFFERENTIABLE_FIELDS:
        tensor = getattr(call.layer, name, None)
        if tensor is not None and tensor.requires_grad:
            inputs[name] = tensor
    return _Step.apply((call, forward_pass, values, list(inputs)), *inputs.values())


class _Step(torch.autograd.Function):
    """Its inputs are the previous step's output and the whole layer's inputs.

    So the gradient can take one of two ways. The quick one goes straight to the layer's inputs. The
    other is the graph that torch would have built: to the previous step, by torch's own operations.
    That is taken whenever anything could tell the two apart.
    """

    @staticmethod
    def forward(
        ctx: Any, given: tuple[StepCall, ForwardPass, Tensor, list[str]], *inputs: Tensor
    ) -> Tensor:
        # In a tuple, autograd does not take `output` for an input.
        call, ctx.forward_pass, output, ctx.names = given
        if call.in_place:
            inputs[0].data = output
            output = inputs[0]
            ctx.mark_dirty(output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call.layer.to_save(output))
        ctx.layer, ctx.record = call.layer.without_activations(), call.record
        ctx.contiguous = _visible_gradients(call)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(ctx.names))
        record, forward_pass, wanted = ctx.record, ctx.forward_pass, set(ctx.names)
        if forward_pass.fixed_weights and not forward_pass.running:
            wanted = {name for name in wanted if not _is_parameter(ctx.layer, name)}
        with without_overrides():
            x, output = ctx.saved_tensors
            layer = ctx.layer if x is None else ctx.layer._replace(x=x)
            if torch.is_grad_enabled() or forward_pass.running or record.was_exposed:
                saved = output if record.saved is None else record.saved
                found = layer.step_gradients(record.id.step, grad, saved, wanted)
            else:
                found = layer.gradients(grad, output, wanted - {"previous"}, forward_pass.cache)
            for name in ctx.contiguous:
                if found.get(name) is not None:
                    found[name] = found[name].contiguous()
        return None, *[found.get(name) if name in wanted else None for name in ctx.names]


def _visible_gradients(call: StepCall) -> list[str]:
    """The inputs whose gradients may reach the model's code, which expects them contiguous."""
    names: list[str] = []
    if not call.should_be_contiguous:
        return names
    if not should_be_contiguous(call.layer.x):
        names.append("x")
    weight = call.layer.weight
    if weight is not None and weight.requires_grad and not weight.is_leaf:
        names.append("weight")
    return names


def _is_parameter(layer: Layer, name: str) -> bool:
    return type(getattr(layer, name, None)) is nn.Parameter
