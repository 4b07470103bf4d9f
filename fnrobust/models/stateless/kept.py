"""Undoing what a forward pass leaves in a module, such as a cache or an activation."""

from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from ...torch_internals.tracing import tensor_tables

_TORCHS_OWN = frozenset(vars(nn.Module()))
_LONG = 256
"""A container with more entries is a table of constants, and comparing it would cost time."""

_ABSENT = object()


class Snapshot:
    """The attributes of each layer, and the entries of the dictionaries and lists among them."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        given = [v for layer in layers for k, v in vars(layer).items() if k not in _TORCHS_OWN]
        given += [tensor_tables(layer)[1] for layer in layers]
        mutable = [each for each in given if isinstance(each, (dict, list)) and len(each) <= _LONG]
        self._layers = [(layer, vars(layer).copy()) for layer in layers]
        self._containers = [(each, each.copy()) for each in mutable]
        self._attributes: dict[tuple[int, str], tuple[nn.Module, str, Any]] = {}
        self._filled: dict[int, tuple[Any, Any]] = {}

    def restore(self) -> None:
        """Put everything back, and note what had changed."""
        for layer, before in self._layers:
            if not _same(now := vars(layer), before):
                for name in {*now, *before}:
                    if now.get(name, _ABSENT) is not (old := before.get(name, _ABSENT)):
                        self._attributes[id(layer), name] = layer, name, old
                _refill(now, before)
        for container, entries in self._containers:
            if not _same(container, entries):
                self._filled[id(container)] = container, entries
                _refill(container, entries)

    def restore_noted(self) -> None:
        """Put back only what has been seen to change. The compiler can trace this."""
        for layer, name, old in self._attributes.values():
            setattr(layer, name, None if old is _ABSENT else old)
        for container, entries in self._filled.values():
            _refill(container, entries)


def _same(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return all(map(is_, chain(now, now.values()), chain(before, before.values())))
    return all(map(is_, now, before))


def _refill(container: Any, entries: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(entries)
    else:
        container.extend(entries)
