"""A convolution, with the batch norm, residual and ReLU that have joined it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _stem, _winograd
from ._layout import channels_last, empty, is_channels_last
from ._prepared import Prepared
from ._steps import Gradients, Step, pulled_back

_gated = torch.ops.aten.threshold_backward.default


class Convolution(NamedTuple):
    """relu(batch_norm(conv2d(x, weight, bias, …), mean, …) + residual).

    Attributes:
        size: The shape of `x`, which a backward pass may no longer have.
        shape: That of the output.
        dense: It is one of the plain kind, in float32 on a CPU.
        tuned: The tuned convolution runs it.
        mean: None if there is no batch norm. With one, only x and the residual get a gradient
            from the whole layer.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    size: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    dense: bool
    tuned: bool
    mean: Tensor | None = None
    variance: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    relu: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether no later call could join it."""
        return self.relu

    def compute(self, prepared: Prepared) -> Tensor:
        weight, bias = self._weights(prepared)
        if self.tuned:
            x = self.x.detach()
            return _winograd.conv3x3(x, weight, self.stride[0], bias, self.residual, self.relu)
        y = F.conv2d(self.x, weight, bias, *self._geometry())
        y = y if self.residual is None else y.add_(self.residual)
        return y.relu_() if self.relu else y

    def to_save(self, output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Its input and output, as far as its gradients need them. An attack lets go of x."""
        weights = self.weight, self.bias, self.norm_weight, self.norm_bias
        trained = any(each is not None and each.requires_grad for each in weights)
        return self.x if trained or not self.tuned else None, output if self.relu else None

    def without_activations(self) -> Self:
        return self._replace(x=None, residual=None)  # type: ignore[arg-type]

    def gradients(
        self, grad: Tensor, output: Tensor | None, wanted: set[str], prepared: Prepared
    ) -> Gradients:
        """Those of the whole layer."""
        weight, tuned = self._weights(prepared)[0], self.tuned
        if tuned:  # For the residual's sake too, whose layers would inherit another layout.
            grad = channels_last(grad)
        if self.relu:
            grad = _gated(grad, output, 0)
        found: Gradients = {"residual": grad}
        sides, stride = list(self.size[2:]), self.stride[0]
        if tuned:
            if "x" in wanted:
                found["x"] = _winograd.conv3x3_input_gradient(grad, weight, stride, sides)
            if "weight" in wanted:
                found["weight"] = _winograd.conv3x3_weight_gradient(grad, self.x, stride)
            if "bias" in wanted:
                found["bias"] = grad.sum((0, 2, 3))
        elif wanted == {"x"} and self.dense and self.size[1] <= _stem.MOST_CHANNELS:
            found["x"] = _stem.stem_input_gradient(grad, weight, sides, self.stride, self.padding)
        else:
            found.update(self._torchs_gradients(grad, weight, wanted))
        return found

    def step_gradients(
        self, step: Step, grad: Tensor, output: Tensor | None, wanted: set[str]
    ) -> Gradients:
        """Those of its last step alone, by torch's operations."""
        if step == "relu":
            return {"previous": _gated(grad, output, 0)}
        if step == "sum":
            return {"previous": grad, "residual": grad}
        if step == "convolution":
            return self._torchs_gradients(grad, self.weight, wanted)
        if self.x is None:  # Batch norm is linear, and its weights get no gradient.
            before = torch.zeros_like(grad)
        else:
            before = F.conv2d(self.x, self.weight, self.bias, *self._geometry())

        def normalized(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return F.batch_norm(y, self.mean, self.variance, weight, bias, False, 0, self.eps)

        inputs = {"previous": before, "norm_weight": self.norm_weight, "norm_bias": self.norm_bias}
        return pulled_back(normalized, inputs, grad, wanted)

    def _torchs_gradients(self, grad: Tensor, weight: Tensor, wanted: set[str]) -> Gradients:
        names = "x", "weight", "bias"
        x = empty(grad, *self.size) if self.x is None else self.x
        geometry = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        found = torch.ops.aten.convolution_backward.default(
            grad, x, weight, [len(weight)], *geometry, [name in wanted for name in names]
        )
        return dict(zip(names, found, strict=True))

    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
        return self.stride, self.padding, self.dilation, self.groups

    def _weights(self, prepared: Prepared) -> tuple[Tensor, Tensor | None]:
        """The kernel in the channels-last layout and the bias, with any batch norm folded in."""
        if self.mean is not None:
            norm = self.mean, self.variance, self.norm_weight, self.norm_bias
            return prepared.once(self._folded, self.weight, self.bias, *norm, float(self.eps))
        if is_channels_last(self.weight):
            return self.weight, self.bias
        return prepared.once(self._laid_out, self.weight), self.bias

    def _laid_out(self) -> Tensor:
        return self.weight.detach().to(memory_format=torch.channels_last)

    def _folded(self) -> tuple[Tensor, Tensor]:
        assert self.mean is not None and self.variance is not None
        scale = (self.variance + self.eps).rsqrt()
        if self.norm_weight is not None:
            scale = scale * self.norm_weight
        shift = scale * (-self.mean if self.bias is None else self.bias - self.mean)
        if self.norm_bias is not None:
            shift = shift + self.norm_bias
        return self._laid_out() * scale.view(-1, 1, 1, 1), shift
