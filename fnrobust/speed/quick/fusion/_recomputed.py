"""Guarding the activation functions whose backward pass computes their input again.

Torch saves the input of a ReLU or SiLU. Fused into a batch norm, they compute it again from the
batch norm's input and statistics, which the model's code may have changed by then.
"""

from collections import defaultdict

from torch import Tensor

from ....torch_internals.intercept import ValuesOnly
from ..layers import Layer, Normalization
from ..layers.weight_cache import storage_of
from ._lazy import StepRecord, tensors_in


class RecomputedInputs:
    """Saves such an input after all, before the model's code can change what it comes from."""

    def __init__(self) -> None:
        self._readers: dict[int, list[tuple[Normalization, StepRecord]]] = defaultdict(list)

    def add(self, layer: Layer, record: StepRecord) -> None:
        if isinstance(layer, Normalization) and record.id.step in ("relu", "silu"):
            for key in _keys(tensors_in(layer)):
                self._readers[key].append((layer, record))

    def save_those_made_from(self, tensors: list[Tensor]) -> None:
        for key in _keys(tensors):
            for layer, record in self._readers.pop(key, []):
                if record.saved is None:
                    with ValuesOnly():
                        record.saved = layer._replace(activation=None).compute()


def _keys(tensors: list[Tensor]) -> list[int]:
    """A tensor's storage finds its aliases, and its identity finds it in a new storage."""
    return [*map(storage_of, tensors), *map(id, tensors)]
