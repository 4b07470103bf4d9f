"""A frozen first convolution whose input gradient is quick on a CPU.

oneDNN fills its vectors with input channels, and an image has only one or three. A matrix
product over patches has no such waste.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from ._operators import operator

MOST_CHANNELS = 3


def suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    return frozen and x.requires_grad and x.shape[1] <= MOST_CHANNELS


def _empty_input(grad: Tensor, weight: Tensor, size: list[int], *_: list[int]) -> Tensor:
    return grad.new_empty(grad.shape[0], weight.shape[1], *size)


# An operator of its own, because inductor would turn `fold` into a slow scatter.
@operator(_empty_input)
def stem_input_gradient(
    grad: Tensor, weight: Tensor, size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    patches = weight.flatten(1).T @ grad.flatten(2)
    return F.fold(
        patches, tuple(size), weight.shape[2:], padding=tuple(padding), stride=tuple(stride)
    )


class _Convolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any) -> Tensor:
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, _, ctx.stride, ctx.padding = inputs
        ctx.size = list(x.shape[2:])
        ctx.save_for_backward(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        (weight,), geometry = ctx.saved_tensors, (ctx.stride, ctx.padding)
        if torch.is_grad_enabled():  # A higher derivative will be taken, which torch's allows.
            shape = (grad.shape[0], weight.shape[1], *ctx.size)
            dx = conv2d_input(shape, weight, grad, *geometry)
        else:
            dx = stem_input_gradient(grad, weight, ctx.size, *geometry)
        return dx, None, None, None, None


@torch.compiler.allow_in_graph
def stem(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    return _Convolution.apply(x, weight, bias, stride, padding)
