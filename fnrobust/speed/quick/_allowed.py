"""The calls that may be given an `Unseen` tensor. Any other call is given torch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._layout import is_channels_last
from ._steps import Step
from ._unseen import Unseen, is_mislaid

Function = Callable[..., Any]

PLAIN_TYPES = (Tensor, nn.Parameter, Unseen)

_METADATA = {
    Tensor.dim,
    Tensor.size,
    Tensor.numel,
    Tensor.__len__,
    Tensor.is_floating_point,
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad")
    ),
}

JOINING: dict[Function, Step] = {
    F.batch_norm: "norm",
    **dict.fromkeys((torch.add, Tensor.add, Tensor.add_), "sum"),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_), "relu"),
    F.silu: "silu",
    F.avg_pool2d: "pool",
}
"""These can become a step of the layer before them."""

_IN_PLACE = {Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.relu_, torch.relu_}
_ANY_LAYOUT = {
    *JOINING,
    *_IN_PLACE,
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("sub", "mul", "div", "sigmoid", "tanh", "mean", "sum")
    ),
    *(F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.gelu, F.mish, F.softplus),
    *(F.hardswish, F.hardsigmoid),
    *(F.max_pool2d, F.adaptive_avg_pool2d, F.interpolate, F.pad, F.group_norm, torch.cat),
}
"""These give the same values in any layout, draw nothing, and return no view of an argument.

From contiguous tensors they make a contiguous one.
"""


def reads_metadata(func: Function, args: Any) -> bool:
    """Whether a call reads neither values nor strides, of a tensor that has no rules of its own.

    `size(axis)` is left out. It is the last call of `vmap` before that copies a tensor's strides.
    """
    return func in _METADATA and len(args) == 1 and type(args[0]) in PLAIN_TYPES


def takes_any_layout(func: Function, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    """Whether torch can run this call on these tensors of its arguments as they are."""
    if func is F.dropout:
        return not (kwargs["training"] and kwargs["p"])
    if func not in _ANY_LAYOUT or kwargs.get("out") is not None or not args:
        return False
    others = [each for each in tensors if not is_mislaid(each)]
    return len(others) == len(tensors) or all(_may_meet_mislaid(each) for each in others)


def is_in_place(func: Function, kwargs: Any) -> bool:
    return func in _IN_PLACE or bool(kwargs.get("inplace"))


def written(func: Function, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call which takes any layout writes to."""
    if func is F.batch_norm and kwargs["training"]:
        return [each for each in args[1:3] if each is not None]
    return [args[0]] if is_in_place(func, kwargs) else []


def _may_meet_mislaid(tensor: Tensor) -> bool:
    """Whether torch's result would be contiguous, and no gradient would show another layout."""
    if tensor.ndim < 2:
        return tensor.is_contiguous()
    if tensor.ndim > 4 or not tensor.is_contiguous():
        return False
    if tensor.ndim == 4 and is_channels_last(tensor):
        return False
    return not tensor.requires_grad or tensor.shape[-2:] == (1, 1)
