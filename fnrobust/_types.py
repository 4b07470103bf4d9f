"""The vocabulary that all layers share."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ._tracing import replaceable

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

    Attributes:
        x: Images, N×C×H×W: floats in [0, 1], or uint8, which a step divides by 255.
        y: Class numbers (N), or soft labels (N×K).
        index: Each example's place in the batch of all processes together, which selects its
            random stream. By default 0, …, N − 1.
        x_adv: The attacked images, once an objective has prepared the batch.
    """

    x: Tensor
    y: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    x_adv: Tensor | None = None
