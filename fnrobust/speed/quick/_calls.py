"""Reading a call of torch as a layer, or as one more step of a layer.

Each function takes the arguments of the call that it reads. It gives None for a call that it does
not understand in full, which torch then runs or refuses.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import _batch_norm, _winograd
from ._batch_norm import Normalization, batch_statistics
from ._convolution import Convolution

Layer = Convolution | Normalization


def convolution(
    kernels: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Convolution | None:
    """`conv2d`. With `kernels`, it may use the tuned convolution."""
    if input.ndim != 4 or weight.ndim != 4 or input.numel() == 0 or weight.numel() == 0:
        return None
    stride, dilation = _pair(stride), _pair(dilation)
    outputs, inputs, height, width = weight.shape
    if padding == "same" and height % 2 and width % 2 and stride == dilation == (1, 1):
        padding = height // 2, width // 2
    padding = _pair(padding)
    if None in (stride, padding, dilation) or min(*stride, *dilation) < 1 or min(padding) < 0:
        return None
    fits = input.shape[1] == inputs * groups and outputs % groups == 0
    fits = fits and (bias is None or bias.shape == (outputs,))
    if not (fits and input.is_floating_point() and _alike(input, weight, bias)):
        return None
    size = tuple(input.shape)
    geometry = zip(size[2:], (height, width), stride, padding, dilation, strict=True)
    sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry]
    if min(sides) < 1:
        return None
    dense = groups == 1 and dilation == (1, 1) and _is_cpu_float32(input)
    even = padding == (1, 1) and stride[0] == stride[1]
    tuned = kernels and dense and even and _winograd.suits(size, weight, stride[0])
    shape = size[0], outputs, *sides
    return Convolution(
        input, weight, bias, size, shape, stride, padding, dilation, groups, dense, tuned
    )


def normalization(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Normalization | None:
    """`batch_norm`. In training this moves the running statistics, unless it gives None."""
    tensors = input, running_mean, running_var, weight, bias
    if not (_is_cpu_float32(input) and _alike(*tensors) and _batch_norm.suits(*tensors)):
        return None
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1 or any(each.requires_grad for each in running) or not eps > 0:
        return None
    if training:
        with torch.no_grad():
            mean, variance = batch_statistics(input, running_mean, running_var, momentum)
    elif running:
        mean, variance = running
    else:
        return None
    return Normalization(input, weight, bias, mean, variance, eps, training)


def silu(input: Tensor, inplace: bool = False) -> Normalization | None:
    """`silu`, after a batch norm that does nothing."""
    if inplace or not (_is_cpu_float32(input) and _batch_norm.suits(input)):
        return None
    mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
    eps = 1e-30  # Not 0, which some releases of torch refuse.
    return Normalization(input, None, None, mean, variance, eps, False, "silu")


def with_norm(
    layer: Layer,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Convolution | None:
    """`batch_norm` with running statistics, in a pass whose parameters get no gradient."""
    if not isinstance(layer, Convolution) or layer.mean is not None or layer.residual is not None:
        return None
    if training or running_mean is None or running_var is None or not eps > 0:
        return None
    norm = [each for each in (running_mean, running_var, weight, bias) if each is not None]
    fits = _alike(layer.x, *norm) and all(each.shape == layer.weight.shape[:1] for each in norm)
    weights = [each for each in (layer.weight, layer.bias, weight, bias) if each is not None]
    computed = any(each.requires_grad and not isinstance(each, nn.Parameter) for each in weights)
    if not fits or computed or running_mean.requires_grad or running_var.requires_grad:
        return None
    return layer._replace(
        mean=running_mean, variance=running_var, norm_weight=weight, norm_bias=bias, eps=eps
    )


def with_residual(layer: Layer, other: Any) -> Convolution | None:
    if not isinstance(layer, Convolution) or layer.residual is not None:
        return None
    fits = isinstance(other, Tensor) and other.shape == layer.shape and _alike(layer.x, other)
    return layer._replace(residual=other) if fits else None


def with_activation(layer: Layer, name: Any) -> Layer | None:
    if isinstance(layer, Convolution):
        return layer._replace(relu=True) if name == "relu" else None
    return None if layer.activation else layer._replace(activation=name)


def with_pooling(
    layer: Layer,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Normalization | None:
    """`avg_pool2d`."""
    geometry = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding), divisor_override
    if isinstance(layer, Convolution) or geometry != ((2, 2), (2, 2), (0, 0), None):
        return None
    return None if layer.shape[2] % 2 or layer.shape[3] % 2 else layer._replace(pooled=True)


def _pair(value: Any) -> Any:
    """Two integers, or None."""
    given = value if isinstance(value, (tuple, list)) else (value,)
    if len(given) in (1, 2) and type(given[0]) is type(given[-1]) is int:
        return given[0], given[-1]
    return None


def _alike(first: Tensor, *others: Tensor | None) -> bool:
    dtype, device = first.dtype, first.device
    return all(t.dtype == dtype and t.device == device for t in others if t is not None)


def _is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32
