"""A linear layer over tokens, in float32."""

from typing import Any

import torch
from torch import Tensor

from ._native import are_plain, call, needs_torch

_NARROWEST = 32  # A narrower layer, such as an adapter, waits on memory and not on arithmetic.


def suits(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether the kernels can run this call of `linear`, and pay.

    A classifier's head has one row for each image, and stays torch's. The batch plays no part, so
    an image gives the same bits in any batch.
    """
    if not are_plain(input, weight, bias) or input.ndim < 3 or weight.ndim != 2:
        return False
    fits = input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    return fits and min(weight.shape) >= _NARROWEST


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _Linear.apply(input, weight, bias) if suits(input, weight, bias) else None


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, for a matrix `b`."""
    (depth, columns), rows = b.shape, a.flatten(0, -2)
    c = a.new_empty(*a.shape[:-1], columns)
    bias = None if bias is None else bias.contiguous()
    call("product", rows, *rows.stride(), b, *b.stride(), bias, c, len(rows), depth, columns)
    return c


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        multiply = torch.matmul if needs_torch(grad) else product
        grad = grad.contiguous()
        rows = grad.reshape(-1, grad.shape[-1])
        dx = multiply(grad, weight) if needs_x else None
        dweight = multiply(rows.T, x.reshape(-1, x.shape[-1])) if needs_weight else None
        return dx, dweight, rows.sum(0) if needs_bias else None
