"""Keeping what is made from weights, for as long as they are known not to have changed."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....torch_internals.tracing import writes_to

T = TypeVar("T")


class _Entry(NamedTuple):
    value: Any
    versions: list[Any]
    others: tuple[Any, ...]  # Holding them keeps their identities from going to new tensors.


class WeightCache:
    """Weights in the kernels' layout, or with a batch norm folded in.

    Torch does not count writes through `.data` or an array. So nothing is kept of memory that has
    been given to a call which might write to it or hand it out.
    """

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()
        self._cached_storages: set[int] = set()
        self._volatile_storages: set[int] = set()

    def get(self, make: Callable[[], T], weight: Tensor, *others: Tensor | float | None) -> T:
        """`make()`, which depends on these tensors and floats alone, and is not `weight` itself."""
        sources = weight, *others
        entry = self._entries.get(weight)
        if entry is not None and entry.versions == _versions(sources):
            return entry.value
        value = make()
        versions = _versions(sources)
        storages = {storage_of(each) for each in sources if isinstance(each, Tensor)}
        if versions is not None and storages.isdisjoint(self._volatile_storages):
            self._entries[weight] = _Entry(value, versions, others)
            self._cached_storages |= storages
        return value

    def mark_volatile(self, tensors: Iterable[Tensor]) -> None:
        """From now on, these tensors may change unnoticed."""
        storages = {storage_of(each) for each in tensors}
        self._volatile_storages |= storages
        if not storages.isdisjoint(self._cached_storages):
            self._entries, self._cached_storages = WeakIdKeyDictionary(), set()


def _versions(sources: tuple[Any, ...]) -> list[Any] | None:
    """None if one of them was made in inference mode, where writes are not counted."""
    try:
        return [
            t if t is None or type(t) is float else (id(t), t.data_ptr(), writes_to(t))
            for t in sources
        ]
    except RuntimeError:
        return None


def storage_of(tensor: Tensor) -> int:
    """A number that tensors share if they share memory."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    except RuntimeError:  # It only wraps another tensor.
        return 0
