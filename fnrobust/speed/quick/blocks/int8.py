"""A linear layer over tokens in 8-bit integers, for passes at fixed weights.

Its gradient is that of the float layer, itself computed in 8 bits. Rounding has none of its own.
"""

import ctypes
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..layers.weight_cache import WeightCache
from ._native import call, kernels, needs_torch
from .product import suits

_WIDEST = 2**16  # Sums of more products could overflow 32 bits.


def linear(
    cache: WeightCache, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """The weight and the bias get no gradient."""
    if not suits(input, weight, bias) or max(weight.shape) > _WIDEST:
        return None
    packed = cache.get(lambda: _PackedWeight(weight.detach()), weight)
    return _Linear.apply(input, packed, None if bias is None else bias.detach())


class Packed:
    """A matrix in 8 bits, with a scale for each column."""

    def __init__(self, matrix: Tensor) -> None:
        self._depth, self._columns = matrix.shape
        built = kernels()
        assert built is not None
        built.int8_packed_size.restype = ctypes.c_int64
        self._words = matrix.new_empty(built.int8_packed_size(*map(ctypes.c_int64, matrix.shape)))
        call("int8_pack", matrix, *matrix.stride(), self._words, *matrix.shape)

    def product(self, a: Tensor, bias: Tensor | None = None) -> Tensor:
        """About a @ matrix + bias."""
        c = a.new_empty(*a.shape[:-1], self._columns)
        sizes = a.numel() // self._depth, self._depth, self._columns
        bias = None if bias is None else bias.contiguous()
        call("int8_product", a.contiguous(), self._words, bias, c, *sizes)
        return c


class _PackedWeight:
    """Each direction is packed when it is first needed."""

    def __init__(self, weight: Tensor) -> None:
        self.floats = weight

    @cached_property
    def forwards(self) -> Packed:
        return Packed(self.floats.T)

    @cached_property
    def backwards(self) -> Packed:
        return Packed(self.floats)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: _PackedWeight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return weight.forwards.product(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if needs_torch(grad):
            return grad @ ctx.weight.floats, None, None
        return ctx.weight.backwards.product(grad), None, None
