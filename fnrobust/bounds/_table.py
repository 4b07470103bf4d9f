"""The rule of each of torch's operations. A builder takes the arguments of its ATen operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._linear import BatchNorm, Convolution, Dense, Pooling, Scale, Sum
from ._nonlinear import Activation, MaxPool, Relu
from ._rule import Rule, Shape, Sliding

_SILU_MINIMUM = -1.2784645427610738


class UnsupportedError(Exception):
    """This use of an operation has no rule. The text continues "The model uses conv2d"."""


@dataclass(frozen=True)
class Operand:
    """An argument that depends on the image: the value of the node with this index."""

    index: int
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape) + 1

    def tensor(self, value: Any) -> Tensor:
        """A constant as a tensor of this type."""
        if isinstance(value, Tensor):
            return value.to(self.device, self.dtype)
        require(not isinstance(value, Operand), "on two values that depend on the image")
        return torch.full((), value, dtype=self.dtype, device=self.device)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def require_apart(condition: bool) -> None:
    require(condition, "across the examples of a batch")


def _pair(sizes: Sequence[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def _linear(x: Operand, weight: Any, bias: Any = None) -> Rule:
    require_apart(x.ndim > 1)
    require(x.tensor(weight).ndim == 2, "with weights that are no matrix")
    return Dense(weight, None if bias is None else x.tensor(bias))


def _matmul(a: Any, b: Any) -> Rule:
    if isinstance(a, Operand):
        require(a.tensor(b).ndim == 2, "with weights that are no matrix")
        return _linear(a, b.T)
    require_apart(b.ndim > 2)
    require(a.ndim == 2, "with weights that are no matrix")
    return Pooling({b.ndim - 2: a.T})


def _addmm(bias: Any, x: Any, weight: Any, *, beta: float = 1, alpha: float = 1) -> Rule:
    require(isinstance(x, Operand) and alpha == beta == 1, "other than as a linear layer")
    return _linear(x, x.tensor(weight).T, bias)


def _conv2d(
    x: Operand,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Rule:
    require(x.ndim == 4 and weight.ndim == 4, "other than on a batch of 2-D maps")
    if isinstance(padding, str):
        reach = [step * (k - 1) for step, k in zip(_pair(dilation), weight.shape[2:], strict=True)]
        total = reach if padding == "same" else [0, 0]
    else:
        total = [2 * side for side in _pair(padding)]
    return Convolution(
        weight,
        bias,
        stride=_pair(stride),
        padding=[both // 2 for both in total],
        dilation=_pair(dilation),
        groups=groups,
        extra=[both % 2 for both in total],
    )


def _convolution(x: Operand, *arguments: Any) -> Rule:
    weight, bias, stride, padding, dilation, transposed, _, groups, *_ = arguments
    require(not transposed, "transposed")
    return _conv2d(x, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Operand, *arguments: Any) -> Rule:
    weight, bias, mean, variance, _, eps = arguments
    constants = (1 if weight is None else weight, 0 if bias is None else bias, mean, variance)
    axes = (-1,) + (1,) * (x.ndim - 2)
    weight, bias, mean, variance = (x.tensor(each).reshape(axes) for each in constants)
    return BatchNorm(weight, bias, mean, variance, eps)


def _add(a: Any, b: Any, alpha: float = 1) -> Rule:
    if not isinstance(a, Operand):
        return Scale(b.tensor(alpha), b.tensor(a))
    if not isinstance(b, Operand):
        return Scale(a.tensor(1), alpha * a.tensor(b))
    return Sum(a.tensor(alpha))


def _multiply(a: Any, b: Any) -> Rule:
    x, factor = (a, b) if isinstance(a, Operand) else (b, a)
    return Scale(x.tensor(factor), x.tensor(0))


def _divide(x: Any, divisor: Any, *, rounding_mode: str | None = None) -> Rule:
    require(not isinstance(divisor, Operand), "with a divisor that depends on the image")
    require(rounding_mode is None, "with rounding")
    return Scale(1 / x.tensor(divisor), x.tensor(0))


def _sum(
    x: Operand, dim: Sequence[int] = (), keepdim: bool = False, *, mean: bool, dtype: Any = None
) -> Rule:
    axes = sorted([axis % x.ndim for axis in dim or (0,)])
    require_apart(0 not in axes)
    columns = {axis: x.tensor(1).expand(x.shape[axis - 1], 1) for axis in axes}
    matrices = {axis: ones / len(ones) if mean else ones for axis, ones in columns.items()}
    return Pooling(matrices, dropped=() if keepdim else axes)


def _separable(x: Operand, pool: Callable[[Tensor, int], Tensor]) -> Rule:
    """Average pooling is one 1-D pooling along each side, whose matrix is that of the identity."""
    identities = [torch.eye(length, dtype=x.dtype, device=x.device) for length in x.shape[-2:]]
    return Pooling({x.ndim - 2 + side: pool(identities[side], side) for side in (0, 1)})


def _avg_pool2d(
    x: Operand,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Rule:
    require(divisor_override is None, "with divisor_override")

    def pool(identity: Tensor, side: int) -> Tensor:
        size, step, pad = (_pair(s)[side] for s in (kernel_size, stride or kernel_size, padding))
        return F.avg_pool1d(identity, size, step, pad, ceil_mode, count_include_pad)

    return _separable(x, pool)


def _adaptive_avg_pool2d(x: Operand, output_size: Sequence[int]) -> Rule:
    return _separable(x, lambda eye, side: F.adaptive_avg_pool1d(eye, _pair(output_size)[side]))


def _max_pool2d(
    x: Operand,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Rule:
    sizes, steps, pads, gaps = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))

    def windows(side: int, length: int, outputs: Tensor) -> Tensor:
        within = gaps[side] * torch.arange(sizes[side], device=x.device)
        return outputs * steps[side] - pads[side] + within

    def pool(z: Tensor) -> Tensor:
        return F.max_pool2d(z, sizes, steps, pads, gaps, ceil_mode)

    sliding = Sliding(steps[0], max(pads)) if steps[0] == steps[1] and not ceil_mode else None
    return MaxPool(pool, (partial(windows, 0), partial(windows, 1)), sliding)


def _adaptive_windows(length: int, outputs: Tensor) -> Tensor:
    count = len(outputs)
    first, last = outputs * length // count, ((outputs + 1) * length - 1) // count
    return (first + torch.arange(length // count + 2, device=outputs.device)).minimum(last)


def _adaptive_max_pool2d(x: Operand, output_size: Sequence[int]) -> Rule:
    size = _pair(output_size)
    return MaxPool(lambda z: F.adaptive_max_pool2d(z, size), (_adaptive_windows,) * 2)


def _amax(x: Operand, dim: Sequence[int] = (), keepdim: bool = False) -> Rule:
    axes = sorted([axis % x.ndim for axis in dim])
    require(x.ndim == 4 and axes == [2, 3], "other than over height and width")
    return MaxPool(lambda z: z.amax(axes, keepdim), (_adaptive_windows,) * 2)


def _clamp(x: Operand, min: float | None = None, max: float | None = None) -> Rule:
    ends = [end for end in (min, max) if end is not None]
    require(not any(isinstance(end, Tensor) for end in ends), "with tensors as its limits")
    if min == 0 and max is None:
        return Relu()
    return Activation(lambda z: z.clamp(min, max), corners=ends)


def _threshold(x: Operand, threshold: float, value: float) -> Rule:
    require(threshold == value, "with a jump")
    return _clamp(x, threshold)


def _leaky_relu(x: Operand, negative_slope: Tensor | float = 0.01) -> Rule:
    return Activation(lambda z: torch.where(z > 0, z, negative_slope * z), corners=[0.0])


def _prelu(x: Operand, weight: Tensor) -> Rule:
    return _leaky_relu(x, weight.reshape((-1,) + (1,) * (x.ndim - 2)))


def _elu(x: Operand, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Rule:
    def elu(z: Tensor) -> Tensor:
        return scale * (z.relu() + alpha * torch.expm1(input_scale * z.clamp(max=0)))

    require(input_scale > 0, "with a negative alpha")
    depth = abs(scale * alpha)
    return Activation(elu, corners=[0.0], curvature=depth * input_scale**2, unit=depth)


def _softplus(x: Operand, beta: float = 1, threshold: float = 20) -> Rule:
    require(threshold >= 20 and beta > 0, "with a negative beta or a threshold below 20")
    # Its jump at the threshold is far smaller than the slack for rounding.
    return Activation(lambda z: F.softplus(z, beta, threshold), curvature=beta / 4, unit=1 / beta)


RULES: dict[str, Callable[..., Rule]] = {
    "linear": _linear,
    "addmm": _addmm,
    "matmul": _matmul,
    "conv2d": _conv2d,
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _add(b, a, -alpha),
    "neg": lambda x: _multiply(x, -1),
    "mul": _multiply,
    "div": _divide,
    "sum": partial(_sum, mean=False),
    "mean": partial(_sum, mean=True),
    "avg_pool2d": _avg_pool2d,
    "adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "max_pool2d": _max_pool2d,
    "adaptive_max_pool2d": _adaptive_max_pool2d,
    "amax": _amax,
    "relu": lambda x: Relu(),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "threshold": _threshold,
    "hardsigmoid": lambda x: Activation(lambda z: (z / 6 + 0.5).clamp(0, 1), corners=[-3.0, 3.0]),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "softplus": _softplus,
    "log_sigmoid": lambda x: Activation(F.logsigmoid, curvature=0.25),
    "sigmoid": lambda x: Activation(torch.sigmoid, curvature=0.0963),
    "tanh": lambda x: Activation(torch.tanh, curvature=0.77),
    "silu": lambda x: Activation(F.silu, corners=[_SILU_MINIMUM], curvature=0.5),
}

SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "clip": "clamp",
    "clamp_min": "clamp",
    "mm": "matmul",
    "_convolution": "convolution",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "max_pool2d_with_indices": "max_pool2d",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
}

BROADCASTING = {"add", "sub", "rsub", "mul", "div"}

PRODUCTS = {"addmm", "matmul"}
"""Besides these and those that broadcast, only a first argument may depend on the image."""

MOVES = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "flip", "roll", "pixel_shuffle", "pixel_unshuffle"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "index", "index_select"),
    *("pad", "constant_pad_nd", "reflection_pad2d", "replication_pad2d", "channel_shuffle"),
    *("cat", "concat", "concatenate", "stack", "expand", "repeat", "tile", "repeat_interleave"),
    *("copy", "slice_scatter", "select_scatter"),
}
"""These only move entries, so running one on numbered entries gives its rule."""

COPIES = {"clone", "contiguous", "alias", "detach", "_to_copy"}
"""These change no value. A cast to float32 rounds, within the slack of the operation before it."""

SHAPED_LIKE = {"fill", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
"""These read only the shape of their first argument."""

SOFTMAXES = {"softmax": F.softmax, "log_softmax": F.log_softmax}
