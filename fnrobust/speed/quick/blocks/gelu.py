"""GELU in its exact form."""

from typing import Any

import torch
from torch import Tensor

from ._native import are_plain, call, needs_torch


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor | None:
    if approximate != "none" or not are_plain(input):
        return None
    is_dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
    return _Gelu.apply(input) if is_dense else None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y = torch.empty_like(x)
        call("gelu", x, y, x.numel())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if needs_torch(grad):
            return torch.ops.aten.gelu_backward(grad, x)
        dx = torch.empty_like(x)
        if grad.stride() != x.stride():
            grad = dx.copy_(grad)
        call("gelu_gradient", grad, x, dx, x.numel())
        return dx
