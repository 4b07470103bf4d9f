"""Quicker convolutions one at a time, which compile, and work under torch.func."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...torch_internals.intercept import packs_saved_tensors
from . import _stem, _winograd
from ._calls import convolution
from ._convolution import Convolution
from ._layout import is_channels_last, laid_out


class Replacing(TorchFunctionMode):
    """Each output is computed at once and has torch's layout, so no other call needs to change."""

    def __init__(self, kernels: bool) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        layer = convolution(self.kernels, *args, **kwargs) if func is F.conv2d else None
        if layer is None or not _can_be_replaced(layer):
            return func(*args, **kwargs)
        x, weight, bias = layer.x, layer.weight, layer.bias
        if layer.tuned:
            y = _winograd.conv3x3(x, laid_out(weight), layer.stride[0], bias)
            return (
                laid_out(y) if is_channels_last(x) or is_channels_last(weight) else y.contiguous()
            )
        if _stem.suits(x, weight, bias):
            return _stem.stem(x, weight, bias, layer.stride, layer.padding)
        return func(*args, **kwargs)


def _can_be_replaced(layer: Convolution) -> bool:
    if not layer.dense or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling():
        return True
    plain = all(type(each) in (Tensor, nn.Parameter) for each in (layer.x, layer.weight))
    return plain and not packs_saved_tensors()
