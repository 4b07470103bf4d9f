"""The tuned 3×3 convolution and its gradients, as operators.

Where a result is not finite, each gives torch's own, in which only the true neighbours of an
infinity or a NaN are affected.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from ._operators import operator
from .layout import channels_last, empty, permuted_to_channels_last
from .library import call

_FEWEST_FILTERS = 192  # Inputs times outputs. Below this the transforms cost more than they save.
_SMALLEST_SIDE = 3  # Of the output. A tile is 4×4, and on a smaller map most of it is waste.


def suits(
    input_shape: tuple[int, ...], weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]
) -> bool:
    """Whether the kernel can run a convolution with no groups or dilation, and beats oneDNN.

    The batch plays no part, so an image gives the same bits in any batch.
    """
    outputs, inputs, height, width = weight.shape
    if (height, width) != (3, 3) or padding != (1, 1) or stride not in ((1, 1), (2, 2)):
        return False
    smallest_side = min(_output_size(input_shape[2:], stride[0]))
    return outputs * inputs >= _FEWEST_FILTERS and smallest_side >= _SMALLEST_SIDE


def _output_size(size: Any, stride: int) -> list[int]:
    return [(side + stride - 1) // stride for side in size]


def _checked_sizes(
    x: Tensor, weight: Tensor, y: Tensor, stride: int, *more: Tensor | None
) -> list[int]:
    """The kernels' macro SIZES. They trust it, so a wrong one would write outside a tensor."""
    (n, inputs, h, w), outputs = x.shape, weight.shape[0]
    fit = weight.shape[1:] == (inputs, 3, 3) and stride in (1, 2) and x.numel() > 0 and outputs > 0
    if not (fit and y.shape == (n, outputs, *_output_size((h, w), stride))):
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, weight, y))
        raise RuntimeError(f"No 3×3 convolution of stride {stride} has the shapes {shapes}.")
    if any(t is not None and t.dtype != torch.float32 for t in (x, weight, y, *more)):
        raise RuntimeError("The tuned convolution takes only float32.")
    return [n, h, w, inputs, outputs, stride]


def _expanded(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _empty_output(x: Tensor, weight: Tensor, stride: int, *_: Any) -> Tensor:
    return empty(x, x.shape[0], weight.shape[0], *_output_size(x.shape[2:], stride))


@operator(_empty_output)
def _conv3x3(
    x: Tensor, weight: Tensor, stride: int, bias: Tensor | None, residual: Tensor | None, relu: bool
) -> Tensor:
    y = _empty_output(x, weight, stride)
    sizes = _checked_sizes(x, weight, y, stride, bias, residual)
    bias = None if bias is None else _expanded(bias, y.shape[1:2]).contiguous()
    residual = None if residual is None else channels_last(_expanded(residual, y.shape))
    if call("forward", channels_last(x), channels_last(weight), bias, residual, relu, y, *sizes):
        y.copy_(F.conv2d(x, weight, bias, stride, 1))
        if residual is not None:
            y.add_(residual)
        if relu:
            y.relu_()
    return y


def _empty_input(grad: Tensor, weight: Tensor, stride: int, size: list[int]) -> Tensor:
    return empty(grad, grad.shape[0], weight.shape[1], *size)


@operator(_empty_input)
def conv3x3_input_gradient(grad: Tensor, weight: Tensor, stride: int, size: list[int]) -> Tensor:
    dx = _empty_input(grad, weight, stride, size)
    sizes = _checked_sizes(dx, weight, grad, stride)
    if call("input_gradient", channels_last(grad), channels_last(weight), dx, *sizes):
        dx.copy_(conv2d_input(dx.shape, weight, grad, stride, 1))
    return dx


def _empty_weight(grad: Tensor, x: Tensor, stride: int) -> Tensor:
    return empty(grad, grad.shape[1], x.shape[1], 3, 3)


@operator(_empty_weight)
def conv3x3_weight_gradient(grad: Tensor, x: Tensor, stride: int) -> Tensor:
    dw = _empty_weight(grad, x, stride)
    sizes = _checked_sizes(x, dw, grad, stride)
    if call("weight_gradient", channels_last(x), channels_last(grad), dw, *sizes):
        dw.copy_(conv2d_weight(x, dw.shape, grad, stride, 1))
    return dw


class _Convolution(torch.autograd.Function):
    """The operator's gradient rule, as a class, since torch.func accepts no other form."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _conv3x3(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, ctx.stride, _, _, relu = inputs
        ctx.size = list(x.shape[2:])
        # An attack needs no gradient for the weights, and so lets go of the input.
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] else None, weight, output if relu else None
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        needs_x, needs_weight, _, needs_bias, needs_residual, _ = ctx.needs_input_grad
        stride = ctx.stride
        # For the residual's sake too, whose layers would inherit another layout.
        grad = permuted_to_channels_last(grad)
        if output is not None:
            grad = torch.ops.aten.threshold_backward(grad, output, 0)
        dx = dw = None
        if torch.is_grad_enabled():  # A higher derivative will be taken, which torch's allow.
            shape = (grad.shape[0], weight.shape[1], *ctx.size)
            if needs_x:
                dx = conv2d_input(shape, weight, grad, stride, 1)
            if needs_weight:
                dw = conv2d_weight(x, weight.shape, grad, stride, 1)
        else:
            dx = conv3x3_input_gradient(grad, weight, stride, ctx.size) if needs_x else None
            dw = conv3x3_weight_gradient(grad, x, stride) if needs_weight else None
        dbias = grad.sum((0, 2, 3)) if needs_bias else None
        dresidual = grad if needs_residual else None
        return dx, dw, None, dbias, dresidual, None


torch.library.register_autograd(
    "fnrobust::conv3x3", _Convolution.backward, setup_context=_Convolution.setup_context
)


@torch.compiler.allow_in_graph
def conv3x3(
    x: Tensor,
    weight: Tensor,
    stride: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """relu(conv2d(x, weight, bias, stride, padding=1) + residual), in channels-last layout."""
    run = _Convolution.apply if torch.is_grad_enabled() else _conv3x3
    return run(x, weight, stride, bias, residual, relu)
