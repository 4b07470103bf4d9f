"""The vocabulary that all layers share."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..torch_internals.tracing import replaceable

Tree: TypeAlias = Any
"""Tensors nested in dictionaries, lists, tuples and named tuples. None is an empty tree."""

Weights: TypeAlias = dict[str, Tensor]
"""Parameters or buffers, by their names in the module."""

Key: TypeAlias = Tensor
"""An int64 tensor of any shape, each entry of which names a random stream."""

Scalar: TypeAlias = float | Tensor
"""A setting. As a 0-d tensor it can change with no recompilation, and be vmapped."""


@replaceable
class Batch(NamedTuple):
    """Examples for one step.

    A batch is a tuple of these four fields. `at` gives one that has three more: `position`,
    `memory` and `shared`. They read as None in a batch that does not have them.

    Attributes:
        x: Images, N×C×H×W: floats in [0, 1], or uint8, which a step divides by 255.
        y: Class numbers (N or N×1), or soft labels (N×K).
        index: Each example's place in the batch of all processes together, which selects its
            random stream. By default 0, …, N − 1.
        x_adv: The attacked images, once an objective has prepared the batch.
    """

    x: Tensor
    y: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    x_adv: Tensor | None = None

    def at(self, position: Tensor | None) -> "Batch":
        """The same examples, with the position of each in the data set."""
        return LocatedBatch(self.x, self.y, self.index, self.x_adv, position, None, None)

    @property
    def position(self) -> Tensor | None:
        """Each example's row in the data set, which stays the same from epoch to epoch."""
        return None

    @property
    def memory(self) -> Any:
        """What a `StatefulObjective` keeps for these examples: tensors of N rows, by name."""
        return None

    @property
    def shared(self) -> Any:
        """What a `StatefulObjective` keeps for all examples together."""
        return None


class _Located(NamedTuple):
    x: Tensor
    y: Tensor
    index: Tensor | None  # type: ignore[assignment]
    x_adv: Tensor | None
    position: Tensor | None
    memory: Any
    shared: Any


@replaceable
class LocatedBatch(_Located, Batch):  # type: ignore[misc]
    """A `Batch` with all seven fields. It is a type of its own, as programs unpack four."""

    __slots__ = ()
