"""Arithmetic on all the leaves of a tree at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals.tracing import foreach, is_plain_eager


class Leaves:
    """A list of tensors that does arithmetic like one tensor, and never in place.

    The other operand is a number or another `Leaves`. A 0-d tensor must go through `apply`,
    because the compiler takes an operator beside a tensor for the tensor's. Run eagerly, an
    operation is one foreach kernel. Those have no batching rule, and the compiler fuses single
    operations better, so under either it is a loop.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)

    def apply(self, op: str, *operands: Any) -> Leaves:
        """`torch.<op>(leaf, *operands)` for each leaf; `op` must have a foreach form."""
        if self.fuses(operands):
            lists = [x.tensors if isinstance(x, Leaves) else x for x in operands]
            return Leaves(foreach(op)(self.tensors, *lists))
        function = getattr(torch, op)
        return Leaves(
            [
                function(leaf, *[x.tensors[i] if isinstance(x, Leaves) else x for x in operands])
                for i, leaf in enumerate(self.tensors)
            ]
        )

    def fuses(self, operands: Sequence[Any]) -> bool:
        """Whether a foreach kernel serves. Autograd cannot follow its 0-d operand."""
        followed = [x for x in operands if isinstance(x, Tensor) and x.requires_grad]
        return bool(self.tensors) and is_plain_eager() and not followed

    def __add__(self, other: Leaves | float) -> Leaves:
        return self.apply("add", other)

    def __sub__(self, other: Leaves | float) -> Leaves:
        return self.apply("sub", other)

    def __mul__(self, other: Leaves | float) -> Leaves:
        return self.apply("mul", other)

    def __truediv__(self, other: Leaves | float) -> Leaves:
        return self.apply("div", other)

    def copy(self) -> Leaves:
        """The same values in new memory."""
        if not (self.tensors and is_plain_eager()):
            return Leaves([leaf.clone() for leaf in self.tensors])
        copies = [torch.empty_like(leaf) for leaf in self.tensors]
        foreach("copy_")(copies, self.tensors)
        return Leaves(copies)

    def norms(self) -> Tensor:
        """The L2 norm of each leaf, as one vector."""
        return torch.stack(self.apply("norm", 2).tensors)
