"""Quicker convolutions with no fusion, for passes that are compiled or run under torch.func."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...torch_internals.intercept import packs_saved_tensors
from .kernels import stem, winograd
from .kernels.layout import is_channels_last, permuted_to_channels_last
from .layers.convolution import Convolution, from_conv2d


class Replacing(TorchFunctionMode):
    """Each output is computed at once and has torch's layout, so no other call needs to change."""

    def __init__(self, kernels: bool) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        layer = from_conv2d(*args, **kwargs, kernels=self.kernels) if func is F.conv2d else None
        if layer is None or not _can_be_replaced(layer):
            return func(*args, **kwargs)
        x, weight, bias, geometry = layer.x, layer.weight, layer.bias, layer.geometry
        if layer.uses_winograd:
            y = winograd.conv3x3(x, permuted_to_channels_last(weight), geometry.stride[0], bias)
            if is_channels_last(x) or is_channels_last(weight):
                return permuted_to_channels_last(y)
            return y.contiguous()
        if stem.suits(x, weight, bias):
            return stem.stem(x, weight, bias, geometry.stride, geometry.padding)
        return func(*args, **kwargs)


def _can_be_replaced(layer: Convolution) -> bool:
    if not layer.is_dense or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling():
        return True
    plain = all(type(each) in (Tensor, nn.Parameter) for each in (layer.x, layer.weight))
    return plain and not packs_saved_tensors()
