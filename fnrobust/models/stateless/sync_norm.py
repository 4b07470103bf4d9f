"""Batch norm written out: to share its statistics, to record them, or to compile under vmap."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...parallel import World
from ...tree.types import Weights

Recorded = list[tuple[Tensor, Tensor]]
"""Buffers of running statistics, each with the statistic of a batch."""


class WrittenOutNorm(TorchFunctionMode):
    """While active, batch norm is plain arithmetic. Compiled under vmap, torch's own is a loop.

    It catches the function and not the layer, so it also serves split batch norm, timm's fused
    layers and a user's own, none of which `nn.SyncBatchNorm` can replace.
    """

    def __init__(self, processes: int = 1) -> None:
        super().__init__()
        self.processes = processes
        self.recorded: Recorded | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            return _batch_norm(self.processes, self.recorded, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class SyncedNorm(WrittenOutNorm):
    """While active, batch norm in training mode takes its statistics over all processes.

    Every process must have as many examples as the others.
    """

    def __init__(self, world: World) -> None:
        super().__init__(world.size)


class RecordedNorm(WrittenOutNorm):
    """While active, batch norm in training mode notes the statistics that it normalises with."""

    def __init__(self, processes: int = 1) -> None:
        super().__init__(processes)
        self.recorded: Recorded = []

    def statistics(self, buffers: Weights) -> Weights:
        """Those statistics, each under the name of the buffer that it was averaged into."""
        return {
            name: value
            for running, value in self.recorded
            for name, buffer in buffers.items()
            if buffer is running
        }


def _batch_norm(
    processes: int,
    recorded: Recorded | None,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training and processes > 1:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    if training or running_mean is None or running_var is None:
        mean, variance = _moments(x, processes)
    else:
        mean, variance = running_mean, running_var
    if training and running_mean is not None and running_var is not None:
        count = processes * x.numel() // x.shape[1]
        running_mean.copy_(running_mean.lerp(mean.detach(), momentum))
        running_var.copy_(running_var.lerp(variance.detach() * count / (count - 1), momentum))
        if recorded is not None:
            recorded.extend([(running_mean, mean), (running_var, variance)])
    shape = (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(input.dtype)


def _moments(x: Tensor, processes: int) -> tuple[Tensor, Tensor]:
    # The gradient of `mean` or `var_mean` leaves the channels-last layout, and takes twice as long.
    axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    mean = x.sum(axes, keepdim=True) / count
    centred = x - mean
    mean, variance = mean.flatten(), (centred * centred).sum(axes) / count
    if processes == 1:
        return mean, variance
    # E[x²] − E[x]² cancels, so the two moments travel in float64.
    moments = torch.stack([mean.double(), variance.double() + mean.double() ** 2])
    first, second = _mean_over_processes(moments, processes).unbind()
    return first.to(x.dtype), (second - first**2).to(x.dtype)


class _Mean(torch.autograd.Function):
    """The mean over processes, which is its own transpose."""

    @staticmethod
    def forward(x: Tensor, processes: int) -> Tensor:
        return World(size=processes).mean(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.processes = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Mean.apply(grad, ctx.processes), None


@torch.compiler.allow_in_graph
def _mean_over_processes(x: Tensor, processes: int) -> Tensor:
    return _Mean.apply(x, processes)
