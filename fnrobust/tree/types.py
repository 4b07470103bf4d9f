"""The types that all layers share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..torch_internals.tracing import replaceable

Tree: TypeAlias = Any
"""Tensors nested in dictionaries, lists, tuples and named tuples. None is an empty tree."""

Weights: TypeAlias = dict[str, Tensor]
"""Parameters or buffers, by their names in the module."""

Key: TypeAlias = Tensor
"""An int64 tensor of any shape, each entry of which names a random stream."""

Scalar: TypeAlias = float | Tensor
"""A setting. As a 0-d tensor it can change with no recompilation, and be vmapped."""

Tap: TypeAlias = Callable[[str, nn.Module, Tensor, Tensor], Tensor]
"""`tap(name, layer, input, output) -> output`, which may replace a layer's output in a pass."""


@replaceable
class Batch(NamedTuple):
    """Examples for one step. A loader sets `x`, `y`, `index` and `position`, and a step the rest.

    Attributes:
        x: Images, N×C×H×W: floats in [0, 1], or uint8, which a step divides by 255.
        y: Class numbers (N or N×1), or soft labels (N×K).
        index: Each example's place in the batch of all processes together, which selects its
            random stream. By default 0, …, N − 1.
        x_adv: The attacked images, once an objective has prepared the batch.
        position: Each example's row in the data set, which stays the same from epoch to epoch.
        memory: What the objective keeps for these examples: tensors of N rows, by name.
        shared: What the objective keeps for all examples together.
    """

    x: Tensor
    y: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    x_adv: Tensor | None = None
    position: Tensor | None = None
    memory: Any = None
    shared: Tree = None

    def at(self, position: Tensor | None) -> "Batch":
        """The same examples, with the position of each in the data set."""
        return self._replace(position=position)


Batches: TypeAlias = Batch | tuple[Batch, Batch]
"""What a step takes: one batch, or a pair if its weight perturbation asks for two."""
