"""Undoing what a forward pass leaves in a module, such as a cache or an activation."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import nn

from ...torch_internals.tracing import buffers_of

_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_LONGEST_CACHE = 256
"""A container with more entries is a table of constants, and comparing it would cost time."""

_ABSENT = object()


class Snapshot:
    """The attributes of each layer, and the entries of the dictionaries and lists among them."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [(layer, vars(layer).copy()) for layer in module.modules()]
        self._containers = [
            (container, container.copy())
            for layer in module.modules()
            for container in _containers_of(layer)
        ]
        self._changed_attributes: dict[tuple[int, str], tuple[nn.Module, str, Any]] = {}
        self._changed_containers: dict[int, tuple[Any, Any]] = {}

    def restore(self) -> None:
        """Put everything back, and note what had changed."""
        for layer, before in self._layers:
            now = vars(layer)
            if _has_same_entries(now, before):
                continue
            for name in {*now, *before}:
                old = before.get(name, _ABSENT)
                if now.get(name, _ABSENT) is not old:
                    self._changed_attributes[id(layer), name] = layer, name, old
            _refill(now, before)
        for container, entries in self._containers:
            if not _has_same_entries(container, entries):
                self._changed_containers[id(container)] = container, entries
                _refill(container, entries)

    def restore_known_changes(self) -> None:
        """Put back only what `restore` has seen change. The compiler can trace this."""
        for layer, name, old in self._changed_attributes.values():
            setattr(layer, name, None if old is _ABSENT else old)
        for container, entries in self._changed_containers.values():
            _refill(container, entries)


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its mode and its attributes back."""
    # TorchScript keeps its mode outside the Python object.
    scripted = [m for m in module.modules() if isinstance(m, torch.jit.ScriptModule)]
    modes = {layer: layer.training for layer in scripted if hasattr(layer, "training")}
    snapshot = Snapshot(module)
    try:
        yield
    finally:
        snapshot.restore()
        for layer, mode in modes.items():
            layer.training = mode


def _containers_of(layer: nn.Module) -> list[Any]:
    values = [value for name, value in vars(layer).items() if name not in _TORCHS_ATTRIBUTES]
    values.append(buffers_of(layer))  # A pass may register a buffer as a cache.
    return [v for v in values if isinstance(v, (dict, list)) and len(v) <= _LONGEST_CACHE]


def _has_same_entries(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))


def _refill(container: Any, entries: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(entries)
    else:
        container.extend(entries)
