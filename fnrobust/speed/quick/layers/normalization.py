"""Batch norm, its activation and pooling in one pass over memory, by kernels/batch_norm.cpp."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..kernels.layout import channels_last, empty
from ..kernels.library import call
from ._arguments import as_pair, is_cpu_float32, same_type_and_device
from .steps import Gradients, Step, autograd_gradients
from .weight_cache import WeightCache

_MOST_CHANNELS = 2**14  # The kernels keep a few numbers for each on the stack.
_ACTIVATION_CODES = {None: 0, "relu": 1, "silu": 2}  # As the kernels number them.


class Normalization(NamedTuple):
    """avg_pool2d(activation(batch_norm(x, …)), 2), where x has even sides if it is `pooled`.

    Attributes:
        training: The statistics are those of x, and so depend on it.
    """

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    training: bool
    activation: Step | None = None
    pooled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the output."""
        if not self.pooled:
            return self.x.shape
        n, channels, height, width = self.x.shape
        return n, channels, height // 2, width // 2

    @property
    def is_complete(self) -> bool:
        """Whether no later call could join it."""
        return self.pooled or self.activation == "relu"

    def with_activation(self, name: Step) -> Normalization | None:
        return self._replace(activation=name) if self.activation is None else None

    def with_avg_pool2d(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Normalization | None:
        halves = as_pair(kernel_size) == (2, 2) and as_pair(stride or kernel_size) == (2, 2)
        plain = as_pair(padding) == (0, 0) and divisor_override is None
        even = self.shape[2] % 2 == 0 and self.shape[3] % 2 == 0
        return self._replace(pooled=True) if halves and plain and even else None

    def compute(self, cache: WeightCache | None = None) -> Tensor:
        x, y = channels_last(self.x), empty(self.x, *self.shape)
        call("normalize", x, *self._kernel_arguments(), y, *_rows_and_channels(x))
        return y

    def to_save(self, output: Tensor) -> tuple[Tensor, None]:
        """Its input and its output, as far as its gradients need them."""
        return self.x, None

    def without_activations(self) -> Normalization:
        return self._replace(x=None)  # type: ignore[arg-type]

    def gradients(
        self, grad: Tensor, output: None, wanted: set[str], cache: WeightCache | None = None
    ) -> Gradients:
        """Those of the whole layer."""
        if grad.shape != self.shape or self.x.dtype != torch.float32:
            raise RuntimeError("The input of a batch norm was replaced before its backward pass.")
        x, dx = channels_last(self.x), empty(self.x, *self.x.shape)
        dweight = dbias = None
        if self.training or "weight" in wanted or "bias" in wanted:
            dweight, dbias = torch.empty_like(self.mean), torch.empty_like(self.mean)
        inputs = channels_last(grad), x, *self._kernel_arguments(), self.training
        call("normalize_gradient", *inputs, dx, dweight, dbias, *_rows_and_channels(x))
        return {"x": dx, "weight": dweight, "bias": dbias}

    def step_gradients(
        self, step: Step, grad: Tensor, saved: Tensor | None, wanted: set[str]
    ) -> Gradients:
        """Those of its last step alone, by torch's operations.

        Args:
            saved: The activation's input, or a ReLU's output, which has the same slope.
        """
        if step == "normalization":
            inputs = {"x": self.x, "weight": self.weight, "bias": self.bias}
            return autograd_gradients(
                lambda *each: self._activate(self._batch_norm(*each)), inputs, grad, wanted
            )
        if step == "pool":
            return {"previous": F.interpolate(grad / 4, scale_factor=2)}
        # A SiLU has a second derivative, for which its input must be part of the graph.
        if saved is None or (step == "silu" and torch.is_grad_enabled()):
            saved = self._batch_norm(self.x, self.weight, self.bias)
        return autograd_gradients(self._activate, {"previous": saved}, grad, wanted)

    def _batch_norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, variance = (None, None) if self.training else (self.mean, self.variance)
        return F.batch_norm(x, mean, variance, weight, bias, self.training, eps=self.eps)

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation is None:
            return y
        return F.relu(y) if self.activation == "relu" else F.silu(y)

    def _kernel_arguments(self) -> tuple[Tensor | float | None, ...]:
        """What the macro LAYER of the kernels takes. A width of 0 means no pooling."""
        activation = _ACTIVATION_CODES[self.activation]
        width = self.x.shape[3] if self.pooled else 0
        return self.mean, self.variance, self.weight, self.bias, float(self.eps), activation, width


def from_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Normalization | None:
    """A call of `batch_norm` as a layer. In training, a layer has moved the running statistics."""
    if not (_suits(input, running_mean, running_var, weight, bias) and eps > 0):
        return None
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1 or any(each.requires_grad for each in running):
        return None
    if training:
        with torch.no_grad():
            mean, variance = batch_statistics(input, running_mean, running_var, momentum)
    elif running:
        mean, variance = running
    else:
        return None
    return Normalization(input, weight, bias, mean, variance, eps, training)


def from_silu(input: Tensor, inplace: bool = False) -> Normalization | None:
    """A call of `silu` as a layer, whose batch norm does nothing."""
    if inplace or not _suits(input):
        return None
    mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
    eps = 1e-30  # Not 0, which some releases of torch refuse.
    return Normalization(input, None, None, mean, variance, eps, training=False, activation="silu")


def batch_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel. The running ones are moved in place."""
    rows, channels = _rows_and_channels(x)
    mean, variance = x.new_empty(channels), x.new_empty(channels)
    call("moments", channels_last(x), mean, variance, rows, channels)
    if running_mean is not None and running_var is not None:
        # Torch's own hides these writes from autograd too.
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * (rows / (rows - 1)), momentum)
    return mean, variance


def _suits(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the kernels can take these. What torch would refuse is left for it to refuse."""
    if x.ndim != 4 or not is_cpu_float32(x) or not same_type_and_device(x, *vectors):
        return False
    channels = x.shape[1]
    if channels > _MOST_CHANNELS or x.numel() <= channels:
        return False
    return all(t.shape == (channels,) and t.is_contiguous() for t in vectors if t is not None)


def _rows_and_channels(x: Tensor) -> tuple[int, int]:
    """The kernels see a matrix with a row for each pixel."""
    return x.numel() // x.shape[1], x.shape[1]
