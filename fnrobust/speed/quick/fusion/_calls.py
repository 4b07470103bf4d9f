"""The calls of torch that may be given a lazy tensor. For any other, it is materialized first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.layout import is_channels_last
from ..layers.steps import Step
from ._lazy import LazyTensor, should_be_contiguous

Function = Callable[..., Any]

_PLAIN_TYPES = (Tensor, nn.Parameter, LazyTensor)

_PROPERTIES = "shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad"
_METADATA = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}

JOINING: dict[Function, Step] = {
    F.batch_norm: "folded_norm",
    torch.add: "residual",
    Tensor.add: "residual",
    Tensor.add_: "residual",
    F.relu: "relu",
    torch.relu: "relu",
    torch.relu_: "relu",
    Tensor.relu: "relu",
    Tensor.relu_: "relu",
    F.silu: "silu",
    F.avg_pool2d: "pool",
}
"""The calls that can become a step of the layer before them."""

_IN_PLACE = {Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.relu_, torch.relu_}
_ARITHMETIC = "sub", "mul", "div", "sigmoid", "tanh", "mean", "sum"
_ANY_LAYOUT = {
    *JOINING,
    *_IN_PLACE,
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(getattr(Tensor, name) for name in _ARITHMETIC),
    *(F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.gelu, F.mish, F.softplus),
    *(F.hardswish, F.hardsigmoid),
    *(F.max_pool2d, F.adaptive_avg_pool2d, F.interpolate, F.pad, F.group_norm, torch.cat),
}
"""These give the same values in any layout, draw nothing, and return no view of an argument.

From contiguous tensors they make a contiguous one.
"""


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, and of no class with rules of its own."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def reads_metadata(func: Function, args: Any) -> bool:
    """Whether a call reads neither values nor strides, of a tensor that has no rules of its own.

    `size(axis)` is left out. It is the last call of `vmap` before that copies a tensor's strides.
    """
    return func in _METADATA and len(args) == 1 and type(args[0]) in _PLAIN_TYPES


def takes_any_layout(func: Function, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    """Whether torch can run this call on these tensors of its arguments as they are."""
    if func is F.dropout:
        return not (kwargs["training"] and kwargs["p"])
    if func not in _ANY_LAYOUT or kwargs.get("out") is not None or not args:
        return False
    others = [each for each in tensors if not should_be_contiguous(each)]
    return len(others) == len(tensors) or all(_keeps_result_contiguous(each) for each in others)


def is_in_place(func: Function, kwargs: Any) -> bool:
    return func in _IN_PLACE or bool(kwargs.get("inplace"))


def written_by(func: Function, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call which takes any layout writes to."""
    if func is F.batch_norm and kwargs["training"]:
        return [each for each in args[1:3] if each is not None]  # The running statistics.
    return [args[0]] if is_in_place(func, kwargs) else []


def _keeps_result_contiguous(tensor: Tensor) -> bool:
    """Beside a tensor that should be contiguous, whether this one leaves torch's result so.

    Its own gradient must not show the other's true layout either.
    """
    if tensor.ndim < 2:
        return tensor.is_contiguous()
    if tensor.ndim > 4 or not tensor.is_contiguous():
        return False
    if tensor.ndim == 4 and is_channels_last(tensor):
        return False
    return not tensor.requires_grad or tensor.shape[-2:] == (1, 1)
