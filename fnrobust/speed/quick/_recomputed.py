"""Activations whose backward pass computes their input again, where torch's has saved it."""

from collections import defaultdict

from torch import Tensor

from ...torch_internals.intercept import values_only
from ._batch_norm import Normalization
from ._calls import Layer
from ._prepared import Prepared, memory_of
from ._unseen import History, tensors_in


class Recomputed:
    """Saves such an input after all, before the model's code can change what it comes from."""

    def __init__(self) -> None:
        self._readers: dict[int, list[tuple[Normalization, History]]] = defaultdict(list)

    def add(self, layer: Layer, history: History) -> None:
        if isinstance(layer, Normalization) and history.place[1] in ("relu", "silu"):
            for tensor in tensors_in(layer):
                for name in _names(tensor):
                    self._readers[name].append((layer, history))

    def keep_what_reads(self, tensors: list[Tensor]) -> None:
        names = [name for tensor in tensors for name in _names(tensor)]
        for layer, history in [each for name in names for each in self._readers.pop(name, [])]:
            if history.kept is None:
                with values_only():
                    history.kept = layer._replace(activation=None).compute(Prepared())


def _names(tensor: Tensor) -> tuple[int, int]:
    """Its memory finds its aliases, and its identity finds it once it has been moved."""
    return memory_of(tensor), id(tensor)
