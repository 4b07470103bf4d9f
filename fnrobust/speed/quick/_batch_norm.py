"""Batch norm, its activation and pooling in one pass over memory, for eager code.

Inductor fuses its own.
"""

from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ._kernels import call
from ._layout import channels_last, empty
from ._prepared import Prepared
from ._steps import Gradients, Step, pulled_back

_MOST_CHANNELS = 2**14  # The kernels keep a few numbers for each on the stack.
_ACTIVATIONS = {None: lambda y: y, "relu": F.relu, "silu": F.silu}  # In the kernels' order.


def suits(x: Tensor, *statistics: Tensor | None) -> bool:
    """Whether the kernels can take these. What torch would refuse is left for it to refuse."""
    if x.ndim != 4 or not 0 < x.shape[1] <= _MOST_CHANNELS or x.numel() <= x.shape[1]:
        return False
    given = [each for each in statistics if each is not None]
    return all(t.shape == x.shape[1:2] and t.is_contiguous() for t in given)


def batch_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel. The running ones are moved in place."""
    rows, channels = _matrix(x)
    mean, variance = x.new_empty(channels), x.new_empty(channels)
    call("moments", channels_last(x), mean, variance, rows, channels)
    if running_mean is not None and running_var is not None:
        # Torch's own hides these writes from autograd too.
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * (rows / (rows - 1)), momentum)
    return mean, variance


class Normalization(NamedTuple):
    """avg_pool2d(activation(batch_norm(x, …)), 2), where x has even sides if it is `pooled`.

    `own` says that the statistics are x's, and so depend on it.
    """

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    own: bool
    activation: Literal["relu", "silu"] | None = None
    pooled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        n, channels, height, width = shape = self.x.shape
        return (n, channels, height // 2, width // 2) if self.pooled else shape

    @property
    def is_complete(self) -> bool:
        """Whether no later call could join it."""
        return self.pooled or self.activation == "relu"

    def compute(self, prepared: Prepared) -> Tensor:
        y = empty(self.x, *self.shape)
        call("normalize", channels_last(self.x), *self._settings(), y, *_matrix(self.x))
        return y

    def to_save(self, output: Tensor) -> tuple[Tensor, None]:
        """Its input and its output, as far as its gradients need them."""
        return self.x, None

    def without_activations(self) -> Self:
        return self._replace(x=None)  # type: ignore[arg-type]

    def gradients(
        self, grad: Tensor, output: None, wanted: set[str], prepared: Prepared
    ) -> Gradients:
        """Those of the whole layer."""
        if grad.shape != self.shape or self.x.dtype != torch.float32:
            raise RuntimeError("The input of a batch norm was replaced before its backward pass.")
        x, dx = channels_last(self.x), empty(self.x, *self.x.shape)
        dweight = dbias = None
        if self.own or "weight" in wanted or "bias" in wanted:
            dweight, dbias = torch.empty_like(self.mean), torch.empty_like(self.mean)
        layer = x, *self._settings(), self.own
        call("normalize_gradient", channels_last(grad), *layer, dx, dweight, dbias, *_matrix(x))
        return {"x": dx, "weight": dweight, "bias": dbias}

    def step_gradients(
        self, step: Step, grad: Tensor, kept: Tensor | None, wanted: set[str]
    ) -> Gradients:
        """Those of its last step alone, by torch's operations.

        Args:
            kept: The activation's input, or a ReLU's output, which has the same slope.
        """
        if step == "normalization":
            inputs = {"x": self.x, "weight": self.weight, "bias": self.bias}
            return pulled_back(self._activated, inputs, grad, wanted)
        if step == "pool":
            return {"previous": F.interpolate(grad / 4, scale_factor=2)}
        before = kept
        if before is None or (step == "silu" and torch.is_grad_enabled()):
            before = self._replace(activation=None)._activated(self.x, self.weight, self.bias)
        activation = _ACTIVATIONS[self.activation]
        return pulled_back(activation, {"previous": before}, grad, wanted)

    def _activated(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, variance = (None, None) if self.own else (self.mean, self.variance)
        y = F.batch_norm(x, mean, variance, weight, bias, self.own, 0, self.eps)
        return _ACTIVATIONS[self.activation](y)

    def _settings(self) -> tuple[Tensor | float | None, ...]:
        activation = list(_ACTIVATIONS).index(self.activation)
        width = self.x.shape[3] if self.pooled else 0
        return self.mean, self.variance, self.weight, self.bias, float(self.eps), activation, width


def _matrix(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[1], x.shape[1]
