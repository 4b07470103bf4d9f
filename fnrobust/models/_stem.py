"""A frozen first convolution whose input gradient is quick on a CPU.

oneDNN fills its vectors with input channels, and an image has only one or three. A matrix
product over patches has no such waste.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Stem(nn.Conv2d):
    """Gives no gradient for its weights."""

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
        return plain and conv.in_channels <= 3 and not isinstance(conv.padding, str)

    def forward(self, x: Tensor) -> Tensor:
        return _Convolution.apply(x, self.weight, self.bias, self.stride, self.padding)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, stride: Any, pad: Any) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.geometry = x.shape[2:], stride, pad
        return F.conv2d(x, weight, bias, stride, pad)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        (weight,) = ctx.saved_tensors
        return _input_gradient(grad.to(weight.dtype), weight, *ctx.geometry), None, None, None, None


# An operator of its own, because inductor would turn `fold` into a slow scatter.
@torch.library.custom_op("fnrobust::input_gradient", mutates_args=())
def _input_gradient(
    grad: Tensor, weight: Tensor, size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    patches = weight.flatten(1).T @ grad.flatten(2)
    return F.fold(patches, tuple(size), weight.shape[2:], 1, tuple(padding), tuple(stride))


@_input_gradient.register_fake
def _(grad: Tensor, weight: Tensor, size: list[int], *_: list[int]) -> Tensor:
    return grad.new_empty(grad.shape[0], weight.shape[1], *size)
