"""A convolution, with the batch norm, residual and ReLU that have joined it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels import stem, winograd
from ..kernels.layout import channels_last, empty, is_channels_last
from ._arguments import as_pair, is_cpu_float32, same_type_and_device
from .steps import Gradients, Step, autograd_gradients
from .weight_cache import WeightCache

_relu_backward = torch.ops.aten.threshold_backward.default


class Geometry(NamedTuple):
    """The arguments of `conv2d` that follow the bias, in its order."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


class Convolution(NamedTuple):
    """relu(batch_norm(conv2d(x, weight, bias, …), mean, …) + residual).

    Attributes:
        input_shape: That of `x`, which a backward pass may no longer have.
        shape: That of the output.
        is_dense: It has no groups and no dilation, and is in float32 on a CPU.
        mean: None if there is no batch norm. With one, only x and the residual get a gradient
            from the whole layer.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    input_shape: tuple[int, ...]
    shape: tuple[int, ...]
    is_dense: bool
    uses_winograd: bool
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

    def with_batch_norm(
        self,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Convolution | None:
        """`batch_norm` with running statistics, in a pass whose parameters get no gradient."""
        if self.mean is not None or self.residual is not None:
            return None
        if training or running_mean is None or running_var is None or not eps > 0:
            return None
        vectors = [each for each in (running_mean, running_var, weight, bias) if each is not None]
        channels = self.weight.shape[:1]
        if any(each.shape != channels for each in vectors):
            return None
        if not same_type_and_device(self.x, *vectors):
            return None
        if running_mean.requires_grad or running_var.requires_grad:
            return None
        if any(_is_computed(each) for each in (self.weight, self.bias, weight, bias)):
            return None
        return self._replace(
            mean=running_mean, variance=running_var, norm_weight=weight, norm_bias=bias, eps=eps
        )

    def with_residual(self, other: Tensor) -> Convolution | None:
        if self.residual is not None or other.shape != self.shape:
            return None
        return self._replace(residual=other) if same_type_and_device(self.x, other) else None

    def with_activation(self, name: Step) -> Convolution | None:
        return self._replace(relu=True) if name == "relu" else None

    def compute(self, cache: WeightCache) -> Tensor:
        weight, bias = self._prepared_weights(cache)
        if self.uses_winograd:
            stride = self.geometry.stride[0]
            return winograd.conv3x3(self.x.detach(), weight, stride, bias, self.residual, self.relu)
        y = F.conv2d(self.x, weight, bias, *self.geometry)
        if self.residual is not None:
            y.add_(self.residual)
        return y.relu_() if self.relu else y

    def to_save(self, output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Its input and output, as far as its gradients need them. An attack lets go of x."""
        weights = self.weight, self.bias, self.norm_weight, self.norm_bias
        trained = any(each is not None and each.requires_grad for each in weights)
        needs_x = trained or not self.uses_winograd
        return (self.x if needs_x else None), (output if self.relu else None)

    def without_activations(self) -> Convolution:
        return self._replace(x=None, residual=None)  # type: ignore[arg-type]

    def gradients(
        self, grad: Tensor, output: Tensor | None, wanted: set[str], cache: WeightCache
    ) -> Gradients:
        """Those of the whole layer."""
        weight, _ = self._prepared_weights(cache)
        if self.uses_winograd:
            # For the residual's sake too, whose layers would inherit another layout.
            grad = channels_last(grad)
        if self.relu:
            grad = _relu_backward(grad, output, 0)
        found: Gradients = {"residual": grad}
        sides, (stride, padding, _, _) = list(self.input_shape[2:]), self.geometry
        if self.uses_winograd:
            if "x" in wanted:
                found["x"] = winograd.conv3x3_input_gradient(grad, weight, stride[0], sides)
            if "weight" in wanted:
                found["weight"] = winograd.conv3x3_weight_gradient(grad, self.x, stride[0])
            if "bias" in wanted:
                found["bias"] = grad.sum((0, 2, 3))
        elif wanted == {"x"} and self.is_dense and self.input_shape[1] <= stem.MOST_CHANNELS:
            found["x"] = stem.stem_input_gradient(grad, weight, sides, stride, padding)
        elif wanted == {"x"} and self.is_dense and self._is_strided_shortcut():
            found["x"] = self._shortcut_gradient(grad, weight)
        else:
            found.update(self._conv2d_gradients(grad, weight, wanted))
        return found

    def step_gradients(
        self, step: Step, grad: Tensor, output: Tensor | None, wanted: set[str]
    ) -> Gradients:
        """Those of its last step alone, by torch's operations."""
        if step == "relu":
            return {"previous": _relu_backward(grad, output, 0)}
        if step == "residual":
            return {"previous": grad, "residual": grad}
        if step == "convolution":
            return self._conv2d_gradients(grad, self.weight, wanted)
        return self._batch_norm_gradients(grad, wanted)

    def _is_strided_shortcut(self) -> bool:
        stride, padding, _, _ = self.geometry
        return self.weight.shape[2:] == (1, 1) and padding == (0, 0) and stride != (1, 1)

    def _shortcut_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Only the pixels that were read get one. oneDNN's own takes 1.4 times as long."""
        down, across = self.geometry.stride
        dx = empty(grad, *self.input_shape).zero_()
        dx[:, :, ::down, ::across] = F.conv2d(grad, weight.transpose(0, 1))
        return dx

    def _conv2d_gradients(self, grad: Tensor, weight: Tensor, wanted: set[str]) -> Gradients:
        names = "x", "weight", "bias"
        found = torch.ops.aten.convolution_backward.default(
            grad_output=grad,
            input=empty(grad, *self.input_shape) if self.x is None else self.x,
            weight=weight,
            bias_sizes=[len(weight)],
            transposed=False,
            output_padding=(0, 0),
            output_mask=[name in wanted for name in names],
            **self.geometry._asdict(),
        )
        return dict(zip(names, found, strict=True))

    def _batch_norm_gradients(self, grad: Tensor, wanted: set[str]) -> Gradients:
        if self.x is None:  # Its weights get no gradient, and it is linear, so any input serves.
            before = torch.zeros_like(grad)
        else:
            before = F.conv2d(self.x, self.weight, self.bias, *self.geometry)

        def batch_norm(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return F.batch_norm(y, self.mean, self.variance, weight, bias, eps=self.eps)

        inputs = {"previous": before, "norm_weight": self.norm_weight, "norm_bias": self.norm_bias}
        return autograd_gradients(batch_norm, inputs, grad, wanted)

    def _prepared_weights(self, cache: WeightCache) -> tuple[Tensor, Tensor | None]:
        """The weight in the channels-last layout and the bias, with any batch norm folded in."""
        if self.mean is not None:
            norm = self.mean, self.variance, self.norm_weight, self.norm_bias, float(self.eps)
            return cache.get(self._folded_weights, self.weight, self.bias, *norm)
        if is_channels_last(self.weight):
            return self.weight, self.bias
        return cache.get(self._channels_last_weight, self.weight), self.bias

    def _channels_last_weight(self) -> Tensor:
        return self.weight.detach().to(memory_format=torch.channels_last)

    def _folded_weights(self) -> tuple[Tensor, Tensor]:
        assert self.mean is not None and self.variance is not None
        scale = (self.variance + self.eps).rsqrt()
        if self.norm_weight is not None:
            scale = scale * self.norm_weight
        shift = scale * (-self.mean if self.bias is None else self.bias - self.mean)
        if self.norm_bias is not None:
            shift = shift + self.norm_bias
        return self._channels_last_weight() * scale.view(-1, 1, 1, 1), shift


def from_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    kernels: bool,
) -> Convolution | None:
    """A call of `conv2d` as a layer. With `kernels`, it may use the Winograd kernel."""
    if input.ndim != 4 or weight.ndim != 4 or input.numel() == 0 or weight.numel() == 0:
        return None
    if not (input.is_floating_point() and same_type_and_device(input, weight, bias)):
        return None
    outputs, inputs, height, width = weight.shape
    input_shape = tuple(input.shape)
    if input_shape[1] != inputs * groups or outputs % groups != 0:
        return None
    if bias is not None and bias.shape != (outputs,):
        return None
    geometry = _geometry((height, width), stride, padding, dilation, groups)
    if geometry is None:
        return None
    shape = (
        input_shape[0],
        outputs,
        _output_side(input_shape[2], height, geometry, axis=0),
        _output_side(input_shape[3], width, geometry, axis=1),
    )
    if min(shape[2:]) < 1:
        return None
    is_dense = groups == 1 and geometry.dilation == (1, 1) and is_cpu_float32(input)
    suits = is_dense and winograd.suits(input_shape, weight, geometry.stride, geometry.padding)
    return Convolution(
        input, weight, bias, geometry, input_shape, shape, is_dense, uses_winograd=kernels and suits
    )


def _geometry(
    kernel: tuple[int, int], stride: Any, padding: Any, dilation: Any, groups: int
) -> Geometry | None:
    stride, dilation = as_pair(stride), as_pair(dilation)
    odd = kernel[0] % 2 == 1 and kernel[1] % 2 == 1
    if padding == "same" and odd and stride == (1, 1) and dilation == (1, 1):
        padding = kernel[0] // 2, kernel[1] // 2
    padding = as_pair(padding)
    if stride is None or padding is None or dilation is None:
        return None
    if min(*stride, *dilation) < 1 or min(padding) < 0:
        return None
    return Geometry(stride, padding, dilation, groups)


def _output_side(side: int, kernel: int, geometry: Geometry, *, axis: int) -> int:
    reach = geometry.dilation[axis] * (kernel - 1) + 1
    return (side + 2 * geometry.padding[axis] - reach) // geometry.stride[axis] + 1


def _is_computed(weight: Tensor | None) -> bool:
    """Whether it needs a gradient though parameters get none, as one made from the image does."""
    return weight is not None and weight.requires_grad and not isinstance(weight, nn.Parameter)
