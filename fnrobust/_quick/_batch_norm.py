"""Batch norm, its activation and pooling in one pass over memory, for eager code.

Inductor fuses its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._kernels import call, channels_last, empty

_MOST_CHANNELS = 2**14  # The kernels keep a few numbers for each on the stack.
_ACTIVATIONS = {None: lambda y: y, "relu": F.relu, "silu": F.silu}  # In the kernels' order.


def suits(x: Tensor, *statistics: Tensor | None) -> bool:
    """Whether the kernels can take these. What torch would refuse is left for it to refuse."""
    if x.ndim != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    given = [each for each in statistics if each is not None]
    alike = all(t.shape == x.shape[1:2] and t.is_contiguous() for t in given)
    return alike and x.shape[1] <= _MOST_CHANNELS and x.numel() > x.shape[1]


def batch_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel. The running ones are moved in place."""
    rows, channels = _matrix(x)
    mean, variance = x.new_empty(channels), x.new_empty(channels)
    call("moments", x, mean, variance, rows, channels)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (rows / (rows - 1)), momentum)
    return mean, variance


class Normalize(torch.autograd.Function):
    """`apply` takes the fields of a `Normalization`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *layer: Any) -> Tensor:
        weight, bias, mean, variance, *ctx.settings = layer
        eps, _, activation, pooled = ctx.settings
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.finish = float(eps), list(_ACTIVATIONS).index(activation), x.shape[3] * pooled
        y = empty(x, *output_shape(x, pooled))
        call("normalize", x, mean, variance, weight, bias, *ctx.finish, y, *_matrix(x))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance = ctx.saved_tensors
        (eps, own, activation, pooled), wanted = ctx.settings, ctx.needs_input_grad[:3]
        found: list[Any]
        if torch.is_grad_enabled():  # A higher derivative will be taken, which torch's allows.
            first, second = (None, None) if own else (mean, variance)
            y = _ACTIVATIONS[activation](F.batch_norm(x, first, second, weight, bias, own, 0, eps))
            y = F.avg_pool2d(y, 2) if pooled else y
            inputs = [t for t, needed in zip((x, weight, bias), wanted, strict=True) if needed]
            grads = iter(torch.autograd.grad(y, inputs, grad, True, True))
            found = [next(grads) if needed else None for needed in wanted]
        else:
            sums = own or wanted[1] or wanted[2]
            found = [empty(x, *x.shape), *(torch.empty_like(mean) if sums else None for _ in "wb")]
            layer = mean, variance, weight, bias, *ctx.finish, own
            call("normalize_gradient", channels_last(grad), x, *layer, *found, *_matrix(x))
        given = [t if needed else None for t, needed in zip(found, wanted, strict=True)]
        return *given, *[None] * 6


def output_shape(x: Tensor, pooled: bool) -> tuple[int, ...]:
    return *x.shape[:2], *(side // 2 if pooled else side for side in x.shape[2:])


def _matrix(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[1], x.shape[1]
