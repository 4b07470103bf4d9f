"""A depthwise convolution that keeps the size of a channels-last input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from ..kernels.layout import channels_last, empty, is_channels_last
from ..layers.convolution import from_conv2d
from ._native import are_plain, call, needs_torch

_SIDES = (3, 5, 7)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not are_plain(input, weight, bias):
        return None
    layer = from_conv2d(input, weight, bias, *args, **kwargs, kernels=False)
    if layer is None or not is_channels_last(input):
        return None
    channels, side = input.shape[1], weight.shape[-1]
    keeps_size = layer.geometry == ((1, 1), (side // 2, side // 2), (1, 1), channels)
    if not keeps_size or side not in _SIDES or weight.shape != (channels, 1, side, side):
        return None
    return _Depthwise.apply(input, weight, bias)


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    images, channels, height, width = x.shape
    return images, height, width, channels, weight.shape[-1]


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y, filters = empty(x, *x.shape), weight.flatten(1).T.contiguous()
    bias = None if bias is None else bias.contiguous()
    call("depthwise", channels_last(x), filters, bias, y, *_sizes(x, weight))
    return y


def _weight_gradient(x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    filters = weight.new_empty(weight[0].numel(), len(weight))
    call("depthwise_filter_gradient", channels_last(x), grad, filters, *_sizes(x, weight))
    return torch.empty_like(weight).copy_(filters.T.view(weight.shape))


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _convolved(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        if needs_torch(grad):
            geometry = 1, weight.shape[-1] // 2, 1, len(weight)
            dx = conv2d_input(grad.shape, weight, grad, *geometry) if needs_x else None
            dweight = conv2d_weight(x, weight.shape, grad, *geometry) if needs_weight else None
        else:
            grad = channels_last(grad)
            dx = _convolved(grad, weight.flip(2, 3), None) if needs_x else None
            dweight = _weight_gradient(x, weight, grad) if needs_weight else None
        return dx, dweight, grad.sum((0, 2, 3)) if needs_bias else None
