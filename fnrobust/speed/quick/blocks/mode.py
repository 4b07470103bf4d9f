"""One eager pass, in which this folder's kernels take the place of torch's operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ....torch_internals.intercept import is_ordinary_autograd, without_overrides
from ..layers.weight_cache import WeightCache
from . import attention, depthwise, gelu, int8, product
from ._native import kernels

_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.linear: product.linear,
    F.gelu: gelu.gelu,
    F.conv2d: depthwise.conv2d,
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
}


def are_built() -> bool:
    """Whether there are kernels for this processor. The first call builds them."""
    return kernels() is not None


class Blocks(TorchFunctionMode):
    """Each output is computed at once and has torch's layout, so no other call needs to change.

    Args:
        cache: If the weights are fixed, keeps what is made from them. They then get no gradient.
        in_int8: Run the linear layers of fixed weights in 8 bits.
    """

    def __init__(self, cache: WeightCache | None, in_int8: bool) -> None:
        super().__init__()
        self._cache, self._in_int8 = cache, in_int8

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _REPLACEMENTS or "out" in kwargs:
            return func(*args, **kwargs)
        if torch.is_autocast_enabled("cpu") or not is_ordinary_autograd():
            return func(*args, **kwargs)
        with without_overrides():
            output = self._in_8_bits(*args, **kwargs) if func is F.linear else None
            if self._cache is not None:
                args = (*args[:1], *map(_without_gradient, args[1:]))
            if output is None:
                output = _REPLACEMENTS[func](*args, **kwargs)
        return func(*args, **kwargs) if output is None else output

    def _in_8_bits(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        if not self._in_int8 or self._cache is None:
            return None
        # One that still needs a gradient may have been computed from the image.
        if any(
            each is not None and _without_gradient(each).requires_grad for each in (weight, bias)
        ):
            return None
        return int8.linear(self._cache, input, weight, bias)


def _without_gradient(value: Any) -> Any:
    return value.detach() if type(value) is nn.Parameter else value
