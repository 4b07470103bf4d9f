"""Keeping what is made from weights, for as long as they are known not to have changed."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.tracing import writes_to

T = TypeVar("T")


class Prepared:
    """Weights in the kernels' layout, or with a batch norm folded in.

    Torch does not count writes through `.data` or an array. So nothing is kept of memory that has
    been given to a call which might write to it or hand it out.
    """

    def __init__(self) -> None:
        self._kept = WeakIdKeyDictionary()
        self._distrusted: set[int] = set()

    def distrust(self, tensors: Iterable[Tensor]) -> None:
        self._distrusted.update(memory_of(each) for each in tensors)

    def once(self, make: Callable[[], T], weight: Tensor, *others: Tensor | float | None) -> T:
        """`make()`, which depends on these arguments alone, and does not return `weight` itself."""
        tensors = [each for each in (weight, *others) if isinstance(each, Tensor)]
        if any(t.is_inference() or memory_of(t) in self._distrusted for t in tensors):
            return make()
        stamp = [
            (id(each), each.data_ptr(), writes_to(each)) if isinstance(each, Tensor) else each
            for each in (weight, *others)
        ]
        kept = self._kept.get(weight)
        if kept is None or kept[0] != stamp:
            # Holding the others keeps their identities from being given to new tensors.
            kept = self._kept[weight] = stamp, make(), others
        return kept[1]


def memory_of(tensor: Tensor) -> int:
    """A number that tensors share if they share memory."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    except RuntimeError:  # It only wraps another tensor.
        return 0
