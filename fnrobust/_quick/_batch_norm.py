"""Batch norm and its ReLU in one pass over memory. It is for eager code: inductor fuses its own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._kernels import call, channels_last, empty

_MOST_CHANNELS = 2**14  # The kernels keep a few numbers for each on the stack.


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
    """`apply(x, weight, bias, mean, variance, eps, own, relu)`. `own` statistics are x's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *layer: Any) -> Tensor:
        weight, bias, mean, variance, *ctx.settings = layer
        eps, _, relu = ctx.settings
        ctx.save_for_backward(x, weight, bias, mean, variance)
        y = empty(x, *x.shape)
        call("normalize", x, mean, variance, weight, bias, float(eps), relu, y, *_matrix(x))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance = ctx.saved_tensors
        (eps, own, relu), wanted = ctx.settings, ctx.needs_input_grad[:3]
        found: list[Any]
        if torch.is_grad_enabled():  # A higher derivative will be taken, which torch's allows.
            first, second = (None, None) if own else (mean, variance)
            y = F.batch_norm(x, first, second, weight, bias, own, 0.0, eps)
            inputs = [t for t, needed in zip((x, weight, bias), wanted, strict=True) if needed]
            grads = iter(torch.autograd.grad(y.relu() if relu else y, inputs, grad, True, True))
            found = [next(grads) if needed else None for needed in wanted]
        else:
            sums = own or wanted[1] or wanted[2]
            found = [empty(x, *x.shape), *(torch.empty_like(mean) if sums else None for _ in "wb")]
            layer = mean, variance, weight, bias, float(eps), relu, own
            call("normalize_gradient", channels_last(grad), x, *layer, *found, *_matrix(x))
        return *(t if needed else None for t, needed in zip(found, wanted, strict=True)), *[
            None
        ] * 5


def _matrix(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[1], x.shape[1]
