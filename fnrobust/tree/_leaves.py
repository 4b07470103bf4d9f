"""Arithmetic on all the leaves of a tree at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals.tracing import foreach, is_plain_eager


class Leaves:
    """A list of tensors that does arithmetic like one tensor.

    The other operand is a number or another `Leaves`. A 0-d tensor must go through `apply`,
    because the compiler takes an operator beside a tensor for the tensor's. Run eagerly, an
    operation is one foreach kernel. Those have no batching rule, and the compiler fuses single
    operations better, so under either it is a loop.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)

    def apply(self, op: str, *operands: Any, reuse: bool = False, **constants: float) -> Leaves:
        """`torch.<op>(leaf, *operands, **constants)` for each leaf; `op` must have a foreach form.

        Args:
            reuse: Nobody else holds these tensors, so the result may overwrite them.
        """
        if not self._can_use_foreach(operands):
            results = []
            for i, leaf in enumerate(self.tensors):
                others = [x.tensors[i] if isinstance(x, Leaves) else x for x in operands]
                results.append(getattr(torch, op)(leaf, *others, **constants))
            return Leaves(results)
        lists = [x.tensors if isinstance(x, Leaves) else x for x in operands]
        if reuse:
            foreach(f"{op}_")(self.tensors, *lists, **constants)
            return self
        return Leaves(foreach(op)(self.tensors, *lists, **constants))

    def _can_use_foreach(self, operands: Sequence[Any]) -> bool:
        # Autograd cannot follow the 0-d operand of a foreach kernel.
        needs_grad = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
        return len(self.tensors) > 0 and is_plain_eager() and not needs_grad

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
