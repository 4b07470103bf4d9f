"""Keeping what is made from weights, for as long as they are known not to have changed."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...torch_internals.tracing import writes_to

T = TypeVar("T")


class Prepared:
    """Weights in the kernels' layout, or with a batch norm folded in.

    Torch does not count writes through `.data` or an array. So nothing is kept of memory that has
    been given to a call which might write to it or hand it out.
    """

    def __init__(self) -> None:
        self._kept = WeakIdKeyDictionary()
        self._relied_on: set[int] = set()
        self._distrusted: set[int] = set()

    def distrust(self, tensors: Iterable[Tensor]) -> None:
        memories = {memory_of(each) for each in tensors}
        self._distrusted |= memories
        if not memories.isdisjoint(self._relied_on):
            self._kept, self._relied_on = WeakIdKeyDictionary(), set()

    def once(self, make: Callable[[], T], weight: Tensor, *others: Any) -> T:
        """`make()`, which depends on these tensors and floats alone, and is not `weight` itself."""
        sources = weight, *others
        kept = self._kept.get(weight)
        if kept is not None and kept[0] == _stamp(sources):
            return kept[1]
        made = make()
        memories = {memory_of(each) for each in sources if isinstance(each, Tensor)}
        if memories.isdisjoint(self._distrusted) and (stamp := _stamp(sources)) is not None:
            # Holding the others keeps their identities from being given to new tensors.
            self._kept[weight] = stamp, made, others
            self._relied_on |= memories
        return made


def _stamp(sources: tuple[Any, ...]) -> list[Any] | None:
    """None if one of them was made in inference mode, where writes are not counted."""
    try:
        return [
            t if t is None or type(t) is float else (id(t), t.data_ptr(), writes_to(t))
            for t in sources
        ]
    except RuntimeError:
        return None


def memory_of(tensor: Tensor) -> int:
    """A number that tensors share if they share memory."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    except RuntimeError:  # It only wraps another tensor.
        return 0
