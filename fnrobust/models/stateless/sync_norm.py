"""Batch norm written out, to take its statistics over all processes or to compile under vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...parallel import World


class SyncedNorm(TorchFunctionMode):
    """While active, batch norm in training mode takes its statistics over all processes.

    It catches the function and not the layer, so it also serves split batch norm, timm's
    fused layers and a user's own. Every process must have as many examples as the others.
    """

    def __init__(self, world: World) -> None:
        super().__init__()
        self.size = world.size

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.batch_norm:
            return _batch_norm(self.size, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class WrittenOutNorm(TorchFunctionMode):
    """While active, batch norm is plain arithmetic. Compiled under vmap, torch's own is a loop."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.batch_norm:
            return _batch_norm(1, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _batch_norm(
    size: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training and size > 1:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    if training or running_mean is None or running_var is None:
        mean, variance = _moments(x, size)
    else:
        mean, variance = running_mean, running_var
    if training and running_mean is not None and running_var is not None:
        count = size * x.numel() // x.shape[1]
        running_mean.copy_(running_mean.lerp(mean.detach(), momentum))
        running_var.copy_(running_var.lerp(variance.detach() * count / (count - 1), momentum))
    shape = (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    result = (x - mean.view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)


def _moments(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    if size == 1:
        return mean, variance
    # E[x²] − E[x]² cancels, so the two moments travel in float64.
    moments = torch.stack([mean.double(), variance.double() + mean.double() ** 2])
    first, second = _mean_over_processes(moments, size).unbind()
    return first.to(x.dtype), (second - first**2).to(x.dtype)


class _Mean(torch.autograd.Function):
    """The mean over processes, which is its own transpose."""

    @staticmethod
    def forward(x: Tensor, size: int) -> Tensor:
        return World(size=size).mean(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.size = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Mean.apply(grad, ctx.size), None


@torch.compiler.allow_in_graph
def _mean_over_processes(x: Tensor, size: int) -> Tensor:
    return _Mean.apply(x, size)
